"""On a GPU, checkpoints are written at intervals, and hold what a write after each epoch would."""

from pathlib import Path

import pytest
import torch
from run_helpers import configure_model
from torch.testing import assert_close

from recbole_h2o import experiment
from recbole_h2o.errors import PausedError
from recbole_h2o.training import trainer

SETTINGS = {"epochs": 4, "embedding_size": 2, "train_batch_size": 10_000, "weight_averaging": 0.5}


@pytest.fixture
def written_files(gpu, monkeypatch):
    """The (name, epoch) of each write. Epoch 2 has the best score."""
    writes, write_checkpoint = [], trainer.write_checkpoint

    def record_write(path, checkpoint):
        writes.append((path.name, checkpoint["epoch"] + 1))
        write_checkpoint(path, checkpoint)

    def evaluate(self, *args, **options):
        return {"ndcg@10": [0.1, 0.3, 0.2, 0.2][len(self.history) - 1]}

    monkeypatch.setattr(trainer, "write_checkpoint", record_write)
    monkeypatch.setattr(trainer.ResumableTrainer, "evaluate", evaluate)
    return writes


def run_bpr(directory, **callbacks):
    """Return the tensors of best.pth and last.pth."""
    config = configure_model("BPR", checkpoint_dir=directory, **SETTINGS)
    result = experiment.run(config, test=False, **callbacks)
    checkpoints = [torch.load(Path(result.run_dir, name), "cpu") for name in ("best.pth", "last.pth")]
    return [(saved["state_dict"], saved["optimizer"]["state"], saved["unaveraged"]) for saved in checkpoints]


EACH_EPOCH = [("best.pth", 1), ("best.pth", 2), ("last.pth", 3), ("last.pth", 4)]


def test_deferred_checkpoints_equal_immediate_ones(written_files, monkeypatch):
    deferred = run_bpr("deferred")
    assert written_files == [("best.pth", 2), ("last.pth", 4)]
    monkeypatch.setattr(trainer, "_GPU_CHECKPOINT_INTERVAL_SECONDS", 0)
    assert_close(deferred, run_bpr("immediate"))
    assert written_files[2:] == EACH_EPOCH


def test_on_validated_finds_the_best_checkpoint_written(written_files):
    run_bpr("saved", on_validated=lambda result: None)
    assert written_files == EACH_EPOCH


def test_a_pause_or_an_interrupt_writes_the_deferred_checkpoint(written_files):
    def interrupt(epoch):
        if epoch.epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_bpr("saved", on_epoch=interrupt)
    with pytest.raises(PausedError):
        run_bpr("saved", pause_after=3)
    assert written_files == [("best.pth", 2), ("last.pth", 3)]
