"""`recbole-h2o demo`."""

from pathlib import Path
from typing import Annotated

import typer

from recbole_h2o.cli.console import out


def demo(
    output_directory: Annotated[Path, typer.Argument(help="A new directory.", metavar="DIRECTORY")],
) -> None:
    """Write a synthetic shop's orders, products and stock list, to try the other commands on."""
    from recbole_h2o.convert.demo import write_demo_files

    write_demo_files(output_directory.expanduser())
    out.print(f"Wrote a synthetic shop to {output_directory}")
