"""Time whole `run_recbole` commands on ml-100k against stock RecBole's LightGCN.

    python benchmarks/whole_run.py

With its defaults, stock LightGCN may stop early, so it is also timed with a larger stopping_step.
"""

import tempfile
from pathlib import Path
from typing import Any

from harness import find_executable, make_comparison_row, measure_command, print_ratios, write_results

from recbole_h2o.storage.results import RunResult

TARGET = 4
STOCK = {"defaults": [], "stopping_step=30": ["--stopping_step=30"]}


def measure_run(*options: str) -> dict[str, Any]:
    """From the start of the process to its exit."""
    with tempfile.TemporaryDirectory() as directory:
        elapsed = measure_command(find_executable("run_recbole"), *options, directory=Path(directory)).seconds
        (run_dir,) = Path(directory, "saved").iterdir()
        result = RunResult.load(run_dir)
    score = result.best_valid_result["ndcg@10"]
    return {"options": options, "seconds": elapsed, "epochs": len(result.history), "valid_ndcg@10": score}


def main() -> None:
    stock = {name: measure_run("--model=LightGCN", "--stock", *more) for name, more in STOCK.items()}
    ours = {model: measure_run(f"--model={model}") for model in ("H2OGNN", "H2OPlus")}
    rows = [
        make_comparison_row(f"{model} against {name}", reference["seconds"], run["seconds"], TARGET)
        for model, run in ours.items()
        for name, reference in stock.items()
    ]
    print_ratios(rows, "stock LightGCN")
    write_results("whole_run", {"commands": [*stock.values(), *ours.values()], "ratios": rows})


if __name__ == "__main__":
    main()
