"""The Python interface's cases of commands.py, in a process of their own. Imports are not timed.

It runs in the directory of the generated files.
"""

import json
import sys
from pathlib import Path

import pandas as pd
import torch
from command_cases import K
from harness import Usage, measure_call
from safetensors.torch import load as load_tensors

import recbole_h2o
from recbole_h2o.convert import convert_frames
from recbole_h2o.serving.recommender import Recommender


def rank_by_product(recommender: Recommender) -> None:
    users, items = (torch.randn(len(ids), 128) for ids in (recommender.users, recommender.items))
    for batch in users.split(256):
        (batch @ items.T).topk(K)


def measure_interface(bundle: Path) -> dict[str, Usage]:
    rows, links, products = (pd.read_csv(f"{name}.csv") for name in ("shop", "friends", "listed"))
    usages = {
        "reference for convert_frames": measure_call(lambda: rows.to_csv("copy.tsv", sep="\t", index=False)),
        "convert_frames": measure_call(
            lambda: convert_frames(rows, "frames", links=links, categories=products)
        ),
        "reference for load, and a first list": measure_call(
            lambda: [load_tensors(path.read_bytes()) for path in bundle.glob("*.safetensors")]
        ),
        "load, and a first list": measure_call(lambda: recbole_h2o.load(bundle).recommend("u0", k=K)),
    }
    recommender = recbole_h2o.load(bundle)
    return usages | {
        "reference for recommend, all users": measure_call(lambda: rank_by_product(recommender)),
        "recommend, all users": measure_call(lambda: recommender.recommend(all_users=True, k=K)),
    }


if __name__ == "__main__":
    bundle, output = map(Path, sys.argv[1:])
    output.write_text(json.dumps(measure_interface(bundle)))
