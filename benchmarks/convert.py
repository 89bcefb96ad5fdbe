"""Time `convert table` against pandas only reading and writing the same rows.

    python benchmarks/convert.py [--rows 1000000 3000000 10000000] [--output FILE]

Each measurement is a fresh process, imports included.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import Usage, find_executable, measure_command, write_results
from pyarrow import csv

PANDAS = "import sys, pandas; pandas.read_csv(sys.argv[1]).to_csv(sys.argv[2], sep='\\t', index=False)"


def write_random_csv(path: Path, rows: int) -> None:
    """Long-tailed users and items in random order, with some repeated pairs."""
    random = np.random.default_rng(0)
    columns = {
        "user_id": (random.random(rows) ** 2 * rows / 20).astype(np.int64),
        "item_id": (random.random(rows) ** 3 * rows / 100).astype(np.int64),
        "rating": random.integers(1, 6, rows),
        "timestamp": random.integers(1_500_000_000, 1_700_000_000, rows),
    }
    csv.write_csv(pa.table(columns), path)


def compare_with_pandas(source: Path, out: Path, *options: object) -> tuple[Usage, Usage]:
    """pandas, then ours."""
    pandas = measure_command(sys.executable, "-c", PANDAS, source, out / "copy.tsv")
    convert = [
        find_executable("recbole-h2o"),
        "convert",
        "table",
        source,
        "--name",
        source.stem,
        "--out",
        out,
    ]
    return pandas, measure_command(*convert, *options)


def compare_row_count(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "rows.csv"
        write_random_csv(source, rows)
        pandas, ours = compare_with_pandas(source, Path(directory))
    return {
        "rows": rows,
        "pandas_seconds": round(pandas.seconds, 2),
        "convert_seconds": round(ours.seconds, 2),
        "ratio_to_pandas": round(ours.seconds / pandas.seconds, 2),
        "peak_mb": round(ours.peak_mb),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 3_000_000, 10_000_000])
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    results = []
    for rows in arguments.rows:
        results.append(compare_row_count(rows))
        print(", ".join(f"{key} {value:,}" for key, value in results[-1].items()), flush=True)
    write_results("convert", results, arguments.output)


if __name__ == "__main__":
    main()
