"""Ordered histories that follow a cycle of items, and a small sequential model."""

from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from recbole_h2o.convert import Options, convert_files
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.models import GraphModel, Schema, SequenceScorer

ITEM_COUNT, MAX_LENGTH = 30, 10
LEAVE_ONE_OUT = Options(sequential=True, split="leave-one-out")


class MarkovChain(GraphModel):
    """A factorised Markov chain. With `decay` 0, it reads only the last item."""

    class Settings(Schema):
        decay: float = 0.0

    uses_sequences = batches_newcomers = True
    uses_friends = False
    defaults = {"learning_rate": 0.05}  # noqa: RUF012

    def __init__(self, settings, graphs):
        super().__init__(settings, graphs)
        self.sources = torch.nn.Parameter(0.1 * torch.randn(self.item_count, 8))
        self.targets = torch.nn.Parameter(0.1 * torch.randn(self.item_count, 8))
        weights = settings.decay ** torch.arange(MAX_LENGTH).flip(0)
        self.register_buffer("weights", weights / weights.sum())

    def forward(self, histories):
        return self.weights @ self.sources[histories] @ self.targets.T

    def iter_batches(self, batch_size, rng):
        padded = torch.from_numpy(self.graphs.sequences.pad(3 * MAX_LENGTH))
        windows = padded.unfold(1, MAX_LENGTH + 1, 1).flatten(0, 1)
        windows = windows[windows[:, -2] > 0]
        for batch in windows[rng.permutation(len(windows))].split(batch_size):
            yield batch[:, :-1], batch[:, -1]

    def loss(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def encode(self):
        device = self.sources.device
        return SequenceScorer(
            self.graphs, lambda rows: self(torch.from_numpy(rows.pad(MAX_LENGTH)).to(device))
        )


def make_histories(user_count=60):
    """Each user has 5 to 8 consecutive items of a cycle, whose order is unrelated to the ids' values."""
    rng = np.random.RandomState(0)
    cycle = [str(item) for item in 1 + rng.permutation(ITEM_COUNT)]
    return {
        str(user): [cycle[(user + step) % ITEM_COUNT] for step in range(rng.randint(5, 9))]
        for user in range(user_count)
    }


def write_histories(histories, path="sequences.txt"):
    Path(path).write_text("".join(f"{user} {' '.join(items)}\n" for user, items in histories.items()))
    return path


def convert_histories(histories, name="cycle", options=LEAVE_ONE_OUT, **files):
    convert_files("adjacency", write_histories(histories), name, "dataset", options=options, **files)
    return open_dataset(name, "dataset")


def get_histories(data, sequences):
    """Return `sequences` in ids, without the users who have no item."""
    rows = zip(data.users, sequences.to_lists(), strict=True)
    return {user: [data.items[item] for item in items] for user, items in rows if items}
