"""Every command of docs/walkthrough.md, as it is written there."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd

from recbole_h2o.cli.run_recbole import main

PAGE = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text()


def test_the_walkthrough_commands_give_the_documented_results(command, capsys):
    outputs = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "").splitlines():
        arguments = [
            argument
            for token in shlex.split(line)
            for argument in ("*" in token and sorted(Path().glob(token))) or [token]
        ]
        if arguments:
            programs = {
                "recbole-h2o": command,
                "run_recbole": lambda *options: main(options),
                "cd": os.chdir,
                "mv": shutil.move,
            }
            outputs.append((line, programs[arguments[0]](*arguments[1:])))
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])

    def get_outputs(substring):
        return [text for line, text in outputs if substring in line]

    for text in (
        *get_outputs("convert table"),
        *get_outputs("inspect"),
        *get_outputs("leaderboard"),
        Path("board/leaderboard.html").read_text(),
    ):
        assert re.search(r"2026-06-01 \S+ to 2026-06-30 .* \d+ returning and \d+ new users", text)
    assert "returning users" in get_outputs("leaderboard")[0]
    (leaderboard,) = json.loads(Path("board/leaderboard.json").read_text())["boards"]
    assert leaderboard["is_retrained"]
    assert leaderboard["rows"][0]["label"] == "H2OPlus"

    lists, stock = pd.read_csv("lists.csv"), pd.read_csv("stock.csv")
    assert set(lists["item_id"]) <= set(stock.query("stock > 0")["sku"])
    assert set(lists.value_counts("user_id")) == {10}
    assert "Skipped 1 unknown id(s) in items: 'GIFT-CARD'" in get_outputs("--all")[0]
    assert "User web-1\n" in get_outputs("--baskets")[0]
    assert get_outputs("--user C8")[0].index("P200") < get_outputs("--user C8")[0].index("P061")

    before, after = get_outputs("--similar-to")
    assert "by its description" in before and before.count("teapot") == 3
    assert "by its users" in after
    assert ["with no order yet" in text.rpartition("It has")[2] for text in get_outputs("refresh")] == [
        True,
        False,
    ]
    assert re.search(r"a visitor .* popularity", capsys.readouterr().out)
