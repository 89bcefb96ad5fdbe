import json

import pandas as pd
import pytest

from recbole_h2o.cli.run_recbole import main as run_recbole
from recbole_h2o.convert import Options, convert_frames

USERS = ["007", "7", '"quoted" name', 'mid"quote', "東京", "90000000000000001"]


@pytest.fixture
def converted_rows(tmp_path):
    rows = [
        (user, f"item {(index * 3 + day) % 30}", day) for index, user in enumerate(USERS) for day in range(10)
    ]
    convert_frames(
        pd.DataFrame(rows, columns=["user", "item", "time"]),
        "shop",
        tmp_path,
        links=pd.DataFrame({"source": USERS, "target": ["stranger", *USERS[:-1]]}),
        categories=pd.DataFrame({"item": ["item 0", "unsold"], "category": "Science Fiction"}),
        options=Options(split="time", ratios=(5, 1, 4)),
    )
    return rows


@pytest.mark.parametrize("arguments", [["--model=CoHet4Rec"], ["--model=BPR", "--stock"]])
def test_run_recbole_uses_the_stored_split_given_only_the_dataset_name(arguments, converted_rows, tmp_path):
    result_path = tmp_path / "result.json"
    paths = [
        f"--data_path={tmp_path}",
        f"--checkpoint_dir={tmp_path / 'saved'}",
        f"--result_file={result_path}",
    ]
    metrics = ["--metrics=[Precision]", "--topk=[20]", "--valid_metric=precision@20"]
    run_recbole([*arguments, *paths, *metrics, "--dataset=shop", "--epochs=1"])
    # A top 20 holds all 19 candidates, so this counts test items: four a user only in the stored split.
    assert json.loads(result_path.read_text())["test_result"]["precision@20"] == pytest.approx(4 / 20)


def test_upstream_recboles_dataset_class_reads_the_same_split(converted_rows, tmp_path, monkeypatch):
    from recbole.config import Config
    from recbole.data.dataset import Dataset

    monkeypatch.setattr("sys.argv", ["run"])
    config = Config("BPR", "shop", [str(tmp_path / "shop" / "shop.yaml")], {"data_path": str(tmp_path)})
    dataset = Dataset(config)
    *_, test = dataset.build()
    users, items = (dataset.id2token(field, test.inter_feat[field]) for field in ("user_id", "item_id"))
    assert set(zip(users, items, strict=True)) == {
        (user, item) for user, item, day in converted_rows if day >= 6
    }
    assert (dataset.user_num - 1, dataset.item_num - 1) == (6, 25)
