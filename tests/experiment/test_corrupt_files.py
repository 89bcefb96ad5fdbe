"""Stored files that were corrupted, truncated or edited."""

from pathlib import Path

import pandas as pd
import pytest
import safetensors.numpy
from run_helpers import configure_model, get_losses_and_metrics, make_id_pairs, run_model

from recbole_h2o import experiment
from recbole_h2o.convert.conversion import convert_frames
from recbole_h2o.data.loading import open_dataset
from recbole_h2o.errors import UserError
from recbole_h2o.storage.results import Rankings


def zero_middle_bytes(path):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(4096) + content[middle + 4096 :])


def load_run_files(run_directory):
    experiment.open_run(run_directory)
    Rankings.load(run_directory / "test_rankings.safetensors")


@pytest.mark.parametrize("name", ["best.pth", "data.safetensors", "test_rankings.safetensors"])
def test_a_corrupt_run_file_is_rejected_and_is_recreated_once_deleted(name):
    first = run_model("BPR")
    run_directory = Path(first.run_dir)
    zero_middle_bytes(run_directory / name)
    with pytest.raises(UserError, match=f"{name} is damaged.*Delete it and train again"):
        load_run_files(run_directory)
    (run_directory / name).unlink()
    assert get_losses_and_metrics(
        experiment.run(configure_model("BPR"), reuse=True)
    ) == get_losses_and_metrics(first)
    load_run_files(run_directory)


def test_data_without_a_checksum_is_verified_against_the_runs_fingerprint():
    path = Path(run_model("Pop").run_dir, "data.safetensors")
    arrays = safetensors.numpy.load_file(path)
    arrays["events.items"][:9] = 0
    safetensors.numpy.save_file(arrays, path)
    with pytest.raises(UserError, match=r"data\.safetensors is damaged"):
        experiment.open_run(path.parent)


def test_an_unfinished_run_completes_once_its_truncated_checkpoint_is_deleted():
    def interrupt(epoch):
        if epoch.epoch == 4:
            raise KeyboardInterrupt

    config = configure_model(
        "BPR", epochs=4, eval_step=2
    )  # The third epoch has no score, so it is not the best.
    with pytest.raises(KeyboardInterrupt):
        experiment.run(config, on_epoch=interrupt)
    (best,) = Path("saved").glob("*/best.pth")
    assert best.with_name("last.pth").exists()
    best.write_bytes(best.read_bytes()[:999])
    with pytest.raises(UserError, match="Delete it"):
        experiment.run(config)
    best.unlink()
    assert get_losses_and_metrics(experiment.run(config)) == get_losses_and_metrics(experiment.run(config))


@pytest.fixture
def dataset_directory():
    links = pd.DataFrame({"source_id": ["u1", "u2"], "target_id": ["u3", "u4"]})
    convert_frames(pd.DataFrame(make_id_pairs(), columns=["user_id", "item_id"]), "d", links=links)
    return Path("atomic_data/d")


@pytest.mark.parametrize(
    "name, edit, note",
    [
        ("d.train.inter", lambda text: "".join(text.splitlines(True)[:-5]), "has changed since it was"),
        ("d.test.inter", lambda text: text + "u1\tnovel", "has changed since it was"),
        ("d.net", lambda text: text.replace("u3", "u5"), "has changed since it was"),
        ("d.net", None, "has been removed"),
        ("d.train.inter", str.rstrip, None),
        ("d.yaml", lambda text: text + "epochs: 3", None),
    ],
)
def test_a_file_that_changed_since_conversion_gets_one_note(name, edit, note, dataset_directory):
    path = dataset_directory / name
    path.write_text(edit(path.read_text())) if edit else path.unlink()
    notes = [line for line in open_dataset("d").notes if "converted" in line]
    assert [line.startswith(f"{name} {note}") for line in notes] == [True] * bool(note)


@pytest.mark.parametrize("name", ["d.train.inter", "d.net", "conversion.json"])
@pytest.mark.parametrize("truncated_byte_count", [2, 9])
def test_a_converted_file_that_is_truncated_within_a_row_is_rejected(
    name, truncated_byte_count, dataset_directory
):
    path = dataset_directory / name
    path.write_bytes(path.read_bytes()[:-truncated_byte_count])
    with pytest.raises(UserError, match=f"{name}.* cut off.*convert the dataset again"):
        open_dataset("d")
