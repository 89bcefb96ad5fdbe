"""Write the dataset ciao-dgnn from the three pickles in datasets/ciao/ciao.zip of github.com/HKUDS/DGNN.

    python benchmarks/ciao_dgnn.py DIRECTORY [--out atomic_data/ciao-dgnn]

DIRECTORY holds the unzipped dataset.pkl, val_neg_samples.pkl and test_neg_samples.pkl.
Reading a pickle can run code, so use only files from that repository.
"""

import argparse
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import scipy.sparse as sp

from recbole_h2o.data.graphs import build_binary_matrix

SPLIT_NAMES = {"train": "train", "valid": "val", "test": "test"}
SETTINGS = """\
benchmark_filename: [train, valid, test]
load_col:
  inter: [user_id, item_id]
  item: [item_id, categories]
  net: [source_id, target_id]
additional_feat_suffix: [net]
alias_of_user_id: [source_id, target_id]
"""


def join_ids(ids: Iterable[int]) -> str:
    return " ".join(str(int(number)) for number in ids)


def convert_pickles(source: Path, out: Path) -> None:
    def read_pickle(name: str) -> Any:
        return pickle.loads((source / f"{name}.pkl").read_bytes())

    def write_atomic_file(suffix: str, header: str, rows: Iterable[tuple[object, object]]) -> None:
        lines = [header, *(f"{first}\t{second}" for first, second in rows)]
        (out / f"{out.name}.{suffix}").write_text("\n".join(lines) + "\n")

    def get_matrix(name: str) -> sp.csr_array:
        return build_binary_matrix(*dataset[name].nonzero(), dataset[name].shape)

    dataset = read_pickle("dataset")
    out.mkdir(parents=True, exist_ok=True)
    for split, name in SPLIT_NAMES.items():
        users, items = get_matrix(name).nonzero()
        write_atomic_file(f"{split}.inter", "user_id:token\titem_id:token", zip(users, items, strict=True))
        if split != "train":
            negatives = read_pickle(f"{name}_neg_samples")
            lists = ((user, join_ids(negatives[user])) for user in users)
            write_atomic_file(f"{split}.negatives", "user_id:token\titem_ids:token_seq", lists)
    write_atomic_file(
        "net", "source_id:token\ttarget_id:token", zip(*get_matrix("trust").nonzero(), strict=True)
    )
    write_atomic_file(
        "item",
        "item_id:token\tcategories:token_seq",
        enumerate(map(join_ids, get_matrix("category").tolil().rows)),
    )
    (out / f"{out.name}.yaml").write_text(SETTINGS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, metavar="DIRECTORY")
    parser.add_argument("--out", type=Path, default=Path("atomic_data/ciao-dgnn"))
    convert_pickles(**vars(parser.parse_args()))
