"""Snapshots of H2OGNN's two channels after each epoch, computed from the run's checkpoints.

The model in training is not accessed, and each epoch seeds its random numbers, so recording does not
change the run.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from recbole_h2o import experiment
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.integration.dataset import GraphDataset
from recbole_h2o.integration.model_spec import ModelSpec
from recbole_h2o.leaderboard.jobs import EpochCallback, Job, JobOutcome, run_job
from recbole_h2o.ops.losses import compute_absolute_correlation
from recbole_h2o.storage.files import DirectoryInUseError, atomic_write, lock_directory
from recbole_h2o.storage.results import BEST_CHECKPOINT, LAST_CHECKPOINT, Epoch
from recbole_h2o.training.checkpoints import read_checkpoint
from recbole_h2o.training.trainer import load_weights

FORMAT_VERSION = 1  # It is in the directory's name, so a release reads only snapshots of its format.
SAMPLE_SIZE = 150  # of users, and of items


@dataclass(frozen=True)
class ChannelSnapshot:
    correlation: np.ndarray  # (1,): the mean of Eq. 11 over all nodes with a training interaction
    users: np.ndarray  # (2, SAMPLE_SIZE, embedding_dim): the homophily and the heterophily channel
    items: np.ndarray


def run_job_with_snapshots(job: Job, on_epoch: EpochCallback = lambda epoch: None) -> JobOutcome:
    """Run `job` and save a snapshot of each epoch. Its directory is separate from runs without snapshots."""
    assert job.data is not None
    config = experiment.configure_from_settings(job.model, job.settings | {"seed": job.seed})
    key = experiment.compute_run_key(config, job.data.fingerprint)
    directory = Path(job.settings["checkpoint_dir"]) / f"channels-v{FORMAT_VERSION}-{key}"
    recorder = _SnapshotRecorder(directory, job.model, job.data)

    def handle_epoch(epoch: Epoch) -> None:
        recorder.save_latest_epoch()  # The previous epoch, whose checkpoint is about to be replaced.
        on_epoch(epoch)

    try:
        with lock_directory(directory):
            job = replace(job, settings=job.settings | {"checkpoint_dir": str(directory)})
            outcome = run_job(job, handle_epoch)
            if outcome.result:
                recorder.save_latest_epoch()
            return outcome
    except (DirectoryInUseError, OSError) as error:
        return JobOutcome("failed", reason=str(error))


def read_snapshots(run_dir: str, epoch_count: int) -> list[ChannelSnapshot]:
    paths = [_get_snapshot_path(Path(run_dir).parent, epoch) for epoch in range(1, epoch_count + 1)]
    return [ChannelSnapshot(**safetensors.numpy.load_file(path)) for path in paths]


def _compute_snapshot(model: Any, data: PreparedData) -> ChannelSnapshot:
    train = data.splits["train"].tocoo()
    correlations, samples = [], []
    with torch.no_grad():
        for all_channels, indices in zip(
            model.network.compute_channels(), (train.row, train.col), strict=True
        ):
            # A fixed seed selects the same nodes in every epoch and run.
            nodes = np.random.default_rng(0).permutation(np.unique(indices))
            channels = [channel[torch.from_numpy(nodes).long()] for channel in all_channels]
            correlations.append(compute_absolute_correlation(*channels))
            samples.append(torch.stack([channel[:SAMPLE_SIZE] for channel in channels]).numpy())
    return ChannelSnapshot(torch.cat(correlations).mean()[None].numpy(), *samples)


def _get_snapshot_path(directory: Path, epoch: int) -> Path:
    return directory / f"epoch-{epoch}.safetensors"


class _SnapshotRecorder:
    """Loads checkpoints into a second instance of the model, which is built on first use."""

    def __init__(self, directory: Path, spec: ModelSpec, data: PreparedData) -> None:
        self.directory, self.spec, self.data = directory, spec, data
        self.model: Any = None

    def save_latest_epoch(self) -> None:
        """Save a snapshot of the newest checkpoint, if there is one."""
        paths = [
            path for name in (BEST_CHECKPOINT, LAST_CHECKPOINT) for path in self.directory.glob(f"*/{name}")
        ]
        if not paths:
            return
        checkpoints = (read_checkpoint(path, torch.device("cpu")) for path in paths)
        latest = max(checkpoints, key=lambda checkpoint: checkpoint["epoch"])
        if self.model is None:
            config = latest["config"]
            self.model = self.spec.recbole_class(config, GraphDataset(config, self.data).build()[0]).eval()
        load_weights(self.model, latest)
        with atomic_write(_get_snapshot_path(self.directory, latest["epoch"] + 1)) as file:
            file.write(safetensors.numpy.save(vars(_compute_snapshot(self.model, self.data))))
