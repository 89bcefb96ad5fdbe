"""Time one request in Python against `implicit`'s ALS: a known user's top 10, and a basket's.

    python benchmarks/single_request.py BUNDLE ... [--requests N] [--output FILE]

Ours is `recommend`, from ids to the finished DataFrame, or `stream`, to an Arrow table. `implicit` has
64 factors, takes and returns indices, and folds a basket in with `recalculate_user`. No case asks for a user
twice. A basket is up to 5 training items of a random user.
The figures are mean CPU seconds on one thread, with loading left out.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from harness import make_comparison_row, print_ratios, write_results
from implicit.cpu.als import AlternatingLeastSquares

from recbole_h2o.data.graphs import get_row_degrees
from recbole_h2o.runtime.threads import limit_threads
from recbole_h2o.serving.loader import load_snapshot
from recbole_h2o.serving.recommender import Recommender

WARM_UP_COUNT = 5


def measure_cpu_seconds(function: Callable[[int], object], request_count: int) -> float:
    for index in range(WARM_UP_COUNT):
        function(index)
    start = time.process_time()
    for index in range(WARM_UP_COUNT, request_count):
        function(index)
    return (time.process_time() - start) / (request_count - WARM_UP_COUNT)


def compare_bundle(bundle: Path, request_count: int) -> list[dict[str, Any]]:
    snapshot = load_snapshot(bundle)
    recommender, data, train = Recommender(snapshot), snapshot.data, snapshot.data.splits["train"]
    rows = sp.csr_matrix((train.data, train.indices.astype("i4"), train.indptr.astype("i4")), train.shape)
    als = AlternatingLeastSquares(64, iterations=1, num_threads=1, random_state=0)
    als.fit(rows, show_progress=False)
    random = np.random.default_rng(0)
    users = random.permutation(np.flatnonzero(get_row_degrees(train)))[:request_count].tolist()
    baskets = [np.sort(random.permutation(rows[user].indices)[:5]) for user in users]
    user_ids = [data.users[user] for user in users]
    basket_ids = [[data.items[item] for item in basket] for basket in baskets]

    def fold_in(index: int) -> object:
        basket = baskets[index]
        row = sp.csr_matrix((np.ones(len(basket), "f4"), basket, [0, len(basket)]), (1, rows.shape[1]))
        return als.recommend(0, row, recalculate_user=True)

    def recommend_known(index: int) -> object:
        return als.recommend(users[index], rows[users[index]])

    cases = {
        "known user": (recommend_known, lambda index: recommender.recommend(user_ids[index]), 1 / 2),
        "known user, Arrow": (
            recommend_known,
            lambda index: list(recommender.stream(user_ids[index])),
            1 / 2,
        ),
        "basket": (fold_in, lambda index: recommender.recommend(history=basket_ids[index]), 1 / 4),
    }
    return [
        make_comparison_row(
            f"{snapshot.description.model}, {data.name}, {name}",
            *(measure_cpu_seconds(function, len(users)) for function in functions),
            target,
        )
        for name, (*functions, target) in cases.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    with limit_threads(1):
        rows = [row for bundle in arguments.bundles for row in compare_bundle(bundle, arguments.requests)]
    print_ratios(rows, "implicit")
    write_results("single_request", rows, arguments.output)


if __name__ == "__main__":
    main()
