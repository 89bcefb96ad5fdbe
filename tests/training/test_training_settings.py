"""Settings and custom trainers take effect as given, or are rejected in one line."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from recbole.model.general_recommender.bpr import BPR
from recbole.trainer import Trainer
from run_helpers import (
    build_recbole_objects,
    configure_model,
    get_losses_and_metrics,
    make_id_pairs,
    run_model,
    write_split,
)

from recbole_h2o import experiment
from recbole_h2o.errors import PausedError, UserError
from recbole_h2o.experiment import run_directory
from recbole_h2o.integration import pipeline_hooks
from recbole_h2o.settings.files import PACKAGE_DIRECTORY
from recbole_h2o.storage.files import lock_directory


class TwoGroups(BPR):
    pass


class TwoGroupsTrainer(Trainer):
    def _build_optimizer(self, **options):
        users, items = self.model.user_embedding.weight, self.model.item_embedding.weight
        optimizer = torch.optim.Adam([{"params": [users], "lr": 0.1}, {"params": [items], "lr": 1e-5}])
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        return optimizer

    def _train_epoch(self, *arguments, **options):
        """Returns the first group's rate plus the second's as its loss, so that the history records them."""
        super()._train_epoch(*arguments, **options)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scheduler.step()
        return sum(rates)


@pytest.mark.parametrize("lr_decay", [1.0, 0.9])
def test_parameter_groups_and_schedulers_keep_their_learning_rates_across_a_resume(lr_decay):
    config = configure_model(TwoGroups, epochs=5, lr_decay=lr_decay)
    with pytest.raises(PausedError):
        experiment.run(config, pause_after=1)
    expected = [0.10001 * 0.5 ** (index // 2) * lr_decay**index for index in range(5)]
    assert [epoch.loss for epoch in experiment.run(config).history] == pytest.approx(expected, rel=1e-9)


def test_resuming_another_checkpoint_uses_the_new_learning_rate():
    checkpoint = Path(run_model("BPR", epochs=1, learning_rate=0.01).run_dir, "best.pth")
    trainer = build_recbole_objects("BPR", learning_rate=0.003).trainer
    trainer.resume_checkpoint(checkpoint)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.003)


def test_several_passes_in_one_epoch_decay_the_learning_rate_once():
    objects = build_recbole_objects("BPR", learning_rate=0.01, lr_decay=0.5)
    for epoch_index in (0, 0, 1, 1, 2, 2):
        objects.trainer._train_epoch(objects.train, epoch_index)
    assert objects.trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.0025)


def test_mixed_precision_is_rejected():
    with pytest.raises(UserError, match="enable_amp=True needs --stock"):
        configure_model("BPR", enable_amp=True)


def test_a_run_whose_directory_is_locked_resumes_from_its_checkpoints():
    config, epochs = configure_model("BPR", epochs=3), []
    with pytest.raises(PausedError):
        experiment.run(config, pause_after=2)
    (locked_directory,) = Path("saved").iterdir()
    with lock_directory(locked_directory):
        resumed = experiment.run(config, reuse=True, on_epoch=epochs.append)
    assert [epoch.epoch for epoch in epochs] == [3]
    assert get_losses_and_metrics(resumed) == get_losses_and_metrics(
        run_model("BPR", epochs=3, checkpoint_dir="other")
    )
    assert experiment.run(config, reuse=True).run_dir == resumed.run_dir


def test_the_selected_gpu_becomes_the_current_device(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(pipeline_hooks, "_upstream_create_samplers", lambda *arguments: None)
    pipeline_hooks._create_samplers(
        {"device": torch.device("cuda", 1), "PLUGIN_MODE": None}, SimpleNamespace(), None
    )
    assert selected == [1]


@pytest.mark.parametrize("key, expected", [("K", "n_interests"), ("lr", "learning_rate")])
def test_a_symbol_suggests_its_setting(key, expected):
    with pytest.raises(UserError, match=f"nearest match is '{expected}'"):
        configure_model("H2OGNN", **{key: 3})


@pytest.mark.parametrize(
    "model, settings, cause",
    [("DGCF", {"n_factors": 5}, "n_factors == 0"), ("CDAE", {"hid_activation": "x"}, "activation")],
)
def test_settings_that_a_recbole_model_rejects_give_one_line(model, settings, cause):
    with pytest.raises(UserError, match=cause):
        run_model(model, **settings)


def test_a_stock_sequential_model_on_a_converted_dataset_gives_one_line(command):
    rows = [f"{user},{item},{index}" for index, (user, item) in enumerate(make_id_pairs())]
    Path("orders.csv").write_text("\n".join(["user_id,item_id,timestamp", *rows]))
    command("convert", "table", "orders.csv", "--name", "shop")
    with pytest.raises(UserError, match="SASRec is a sequential model"):
        run_model("SASRec", "shop", stock=True, train_neg_sample_args=None)


@pytest.mark.parametrize("edited_file", ["errors.py", "data/prepared.py", "new_package/module.py"])
def test_code_is_in_the_run_key_unless_it_is_listed(edited_file, monkeypatch):
    assert all((PACKAGE_DIRECTORY / name).exists() for name in run_directory.CODE_OUTSIDE_RUNS)
    package = Path(shutil.copytree(PACKAGE_DIRECTORY / "data", "package/data")).parent
    monkeypatch.setattr(run_directory, "PACKAGE_DIRECTORY", package)
    before = run_directory.compute_code_fingerprint.__wrapped__()
    (package / edited_file).parent.mkdir(exist_ok=True)
    (package / edited_file).write_text("changed = True")
    assert run_directory.compute_code_fingerprint.__wrapped__() != before


@pytest.mark.parametrize(
    "retrain, expected", [(False, {"valid": 1, "test": 2}), (True, {"valid": 1, "test": 1})]
)
def test_a_result_counts_the_cold_start_users(retrain, expected):
    valid = [("new1", "i1"), ("u1", "i59")]
    write_split("cold", make_id_pairs(), valid, [("new1", "i2"), ("new2", "i2"), ("u2", "i58")])
    assert run_model("Pop", "cold", retrain=retrain).fallback_user_counts == expected
