import json
import re
from itertools import count

import pytest
from typer.testing import CliRunner

from recbole_h2o.cli.app import app


class ConversionResult:
    """A converted dataset, parsed with string methods only, and the output of the command."""

    def __init__(self, directory, output=""):
        self.directory, self.output = directory, output
        self.record = json.loads((directory / "conversion.json").read_bytes())
        self.files = {path.name: path.read_bytes() for path in directory.glob(f"{directory.name}.*")}

    def get_rows(self, suffix):
        _, *lines = self.files[f"{self.directory.name}.{suffix}"].decode().split("\n")[:-1]
        return [tuple(line.split("\t")) for line in lines]

    @property
    def interactions(self):
        return sorted(row for split in ("train", "valid", "test") for row in self.get_rows(f"{split}.inter"))

    def get_dropped_count(self, table, step_pattern):
        steps = [step for step in self.record["steps"] if step["table"] == table]
        (step,) = [step for step in steps if re.search(step_pattern, step["step"])]
        return step["dropped"]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def run_convert(tmp_path):
    """Run the command, each time into a new directory unless `out` is given."""
    run_numbers = count()

    def run_convert(*arguments, out=None):
        out = out or tmp_path / f"out{next(run_numbers)}"
        argv = ["convert", *map(str, arguments), "--name", "data", "--out", str(out)]
        result = CliRunner().invoke(app, argv, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return ConversionResult(out / "data", result.output)

    return run_convert


@pytest.fixture
def read_converted():
    return ConversionResult
