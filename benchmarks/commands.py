"""Time everything that users call, with its peak memory, beside stock RecBole or a floor.

    python benchmarks/commands.py [--sizes small large] [--groups data requests] [--output FILE]

The inputs are generated CSV files. Commands are timed from start to exit, imports included. Results are
written after each group, and replace only the rows of that size and group. A GPU is used when there is one.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from command_cases import GROUPS, Case
from command_inputs import Size, Workspace, write_csv_files
from harness import RESULTS, make_comparison_row, write_results

SIZES = {
    "small": Size(1500, 2500, 50_000, "LightGCN,H2OPlus,H2OGNN,CoHet4Rec,Pop", epochs=3, trials=4),
    "large": Size(25_000, 20_000, 1_000_000, "H2OPlus,CoHet4Rec,Pop", epochs=1, trials=2),
}


def build_row(case: Case, size: str, group: str) -> dict[str, Any]:
    return make_comparison_row(case.name, case.reference.seconds, case.ours.seconds) | {
        "size": size,
        "group": group,
        "reference": case.reference_name,
        "reference_peak_mb": case.reference.peak_mb,
        "our_peak_mb": case.ours.peak_mb,
        "reference_cpu_seconds": case.reference.cpu_seconds,
        "our_cpu_seconds": case.ours.cpu_seconds,
    }


def replace_group_rows(path: Path, size: str, group: str, rows: list[dict[str, Any]]) -> None:
    """Write `rows` to `path`, and keep its rows of the other sizes and groups that still exist."""
    earlier_rows = json.loads(path.read_text())["results"] if path.exists() else []
    kept_rows = [
        row
        for row in earlier_rows
        if row.get("group") in GROUPS and (row["size"], row["group"]) != (size, group)
    ]
    write_results("commands", kept_rows + rows, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--output", type=Path, default=RESULTS / "commands.json")
    parser.add_argument("--work_directory", type=Path, help="Keep the files, for profiling, in this new one.")
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(options.work_directory or temporary_directory, size).resolve()
            write_csv_files(directory, SIZES[size])
            workspace = Workspace(directory, SIZES[size])
            for group in options.groups:
                rows = []
                for case in GROUPS[group](workspace):
                    rows.append(build_row(case, size, group))
                    print(
                        "{size:5} {case:40} {our_seconds:7.2f} s {speed_up:7.2f}x as fast "
                        "as {reference} ({reference_seconds:.2f} s)".format(**rows[-1]),
                        flush=True,
                    )
                replace_group_rows(options.output, size, group, rows)


if __name__ == "__main__":
    main()
