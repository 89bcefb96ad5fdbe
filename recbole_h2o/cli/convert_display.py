"""What `recbole-h2o convert` prints."""

import shlex
from pathlib import Path
from typing import Any

from recbole_h2o.cli.console import out as console
from recbole_h2o.convert.options import DEFAULT_OUTPUT_DIRECTORY


def print_conversion_record(record: dict[str, Any], output_directory: Path) -> None:
    """Print the sources, row counts, joins and notes of `record`, the content of conversion.json."""
    from recbole_h2o.data.windows import describe_repeat_fraction
    from recbole_h2o.storage.results import Window

    for source in record["sources"]:
        used_columns = ", ".join(f"{role}={label}" for role, label in source["columns"].items())
        unused_columns = (
            f"; not used: {', '.join(map(str, source['unused_columns']))}" if source["unused_columns"] else ""
        )
        console.print(
            f"Read {source['file']} (sha256 {source['sha256'][:12]}): {used_columns}{unused_columns}"
        )
    for step in record["steps"]:
        change = step["added"] - step["dropped"]
        if step["step"] == "read":
            console.print(f"\n{step['table']}\n{change:>14,}  read")
        else:
            console.print(f"{change:>+14,}  {step['step']}" if change else f"{0:>14}  {step['step']}")
    if record["joins"]:
        console.print("\nmatched ids")
    for join in record["joins"]:
        console.print(
            f"{join['matched_ids']:>14,}  of the {join['interaction_ids']:,} {join['entity']} ids of the "
            f"interactions, and of the {join['table_ids']:,} of the {join['table']}"
        )
    if record["random_holdout"]:
        console.print(f"\n{record['random_holdout']}")
    if "windows" in record:
        console.print("\nsplit by time, of items that are new to their user")
    for window in map(Window.model_validate, record.get("windows", ())):
        console.print(f"{window.phase:>14}  {window}")
    if event_weights := record["event_weights"]:
        weights = ", ".join(f"{name}={weight:g}" for name, weight in event_weights.items())
        console.print(f"\nThe target event is {next(iter(event_weights))}. The event weights are {weights}.")
    if record["repeat_fraction"]:
        console.print(f"\n{describe_repeat_fraction(record['repeat_fraction'])}")
    for note in record["notes"]:
        console.print(f"\nNote: {note}")
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in record["counts"].items())
    console.print(f"\nWrote {output_directory / record['name']}: {counts}")
    data_path = (
        ""
        if output_directory == DEFAULT_OUTPUT_DIRECTORY
        else f" --data_path={shlex.quote(str(output_directory))}"
    )
    console.print(f"Next: run_recbole --model=H2OPlus --dataset={record['name']}{data_path}")
