"""A run's progress bar and final table."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from recbole_h2o.cli.console import err, out
from recbole_h2o.data.windows import describe_task, describe_windows
from recbole_h2o.storage.results import Epoch, RunResult

_EPOCHS_BETWEEN_LOG_LINES = 10


@contextmanager
def show_epoch_progress(config: Any, epochs: int | None = None) -> Iterator[Callable[[Epoch], None]]:
    """Yield an `on_epoch` callback that updates a progress bar, or logs every tenth epoch to a file."""
    metric, epochs = config["valid_metric"].lower(), epochs or config["epochs"]
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()]
    columns += [TextColumn("{task.fields[status]}", markup=False), TimeElapsedColumn()]
    is_live = config["show_progress"] and err.is_terminal
    with Progress(*columns, console=err, transient=True, disable=not is_live, refresh_per_second=4) as bar:
        task = bar.add_task(f"{config['model']} on {config['dataset']}", total=epochs, status="")

        def show_epoch(epoch: Epoch) -> None:
            # A closed form has no loss, and only one epoch whatever the settings allow.
            status = f"loss {epoch.loss:.4g}" if epoch.loss else "fitted"
            if epoch.valid_result:
                status += f"  valid {metric} {epoch.valid_result[metric]:.4f}"
            bar.update(task, completed=epoch.epoch, status=status)
            if config["show_progress"] and not is_live and epoch.epoch % _EPOCHS_BETWEEN_LOG_LINES == 1:
                err.print(f"epoch {epoch.epoch}/{epochs}  {status}" if epoch.loss else status)

        yield show_epoch


def print_result(result: RunResult) -> None:
    """Print a run's summary, its table of metrics and its directories."""
    is_labelled = result.settings["eval_args"]["mode"]["test"] == "labeled"
    task = "labelled interactions" if is_labelled else f"{result.protocol} ranking"
    out.print(
        f"{result.model} on {result.dataset}, {task}{', stock' if result.stock else ''}: "
        f"epoch {result.best_epoch} of {len(result.history)}, "
        f"{result.timings['total']:.1f} s on {result.device}"
    )
    exclude_seen = result.settings.get("exclude_seen", True)
    task_notes = [] if result.stock else describe_task(exclude_seen, result.is_last_order_split)
    for line in (*task_notes, *describe_windows(result.windows, exclude_seen)):
        out.print(line)
    if rules := result.settings.get("rules"):
        out.print(f"The lists were evaluated with the rules {json.dumps(rules)}.")
    if result.unused_inputs:
        names = ", ".join(result.unused_inputs).replace("_", " ")
        out.print(f"{result.model} does not read these inputs of the dataset: {names}.")
    for split, user_count in (result.fallback_user_counts or {}).items():
        if user_count:
            out.print(f"{user_count:,} {split} users are cold-start users, and got popular items.")
    if result.retrained:
        out.print("The tested model was trained again for that many epochs, with the validation split.")
    split_results = {"valid": result.best_valid_result, "test": result.test_result}
    split_results |= {f"test, {name}": metrics for name, metrics in result.test_result_by_target_type.items()}
    metrics_by_split = {split: metrics for split, metrics in split_results.items() if metrics}
    if metrics_by_split:
        table = Table("metric", *metrics_by_split, box=box.SIMPLE_HEAD)
        for name in next(iter(metrics_by_split.values())):
            cells = (
                f"{metrics[name]:.4f}" if name in metrics else "" for metrics in metrics_by_split.values()
            )
            table.add_row(name, *cells)
        out.print(table)
    out.print(f"Data: {result.data_dir}")
    out.print(f"Run directory: {result.run_dir}")
