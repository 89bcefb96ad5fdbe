"""Complete runs: every supported model, reproducibility, resuming, and the files in a run directory."""

import errno
import json
import shutil
import signal
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from model_helpers import get_single_pass_settings
from run_helpers import (
    ID_HEADER,
    REPOSITORY,
    build_recbole_objects,
    configure_model,
    get_losses_and_metrics,
    have_equal_weights,
    make_id_pairs,
    run_model,
    run_python,
    write_atomic_file,
)

from recbole_h2o import experiment
from recbole_h2o.cli.run_recbole import main
from recbole_h2o.errors import DivergedError, UserError
from recbole_h2o.integration.model_spec import _import_built_in_class
from recbole_h2o.models.registry import PROJECT_MODELS
from recbole_h2o.storage.results import RunResult
from recbole_h2o.training.checkpoints import read_checkpoint


class InterruptError(Exception):
    pass


def run_until_interrupted(config, last_epoch):
    def interrupt(epoch):
        if epoch.epoch == last_epoch:
            raise InterruptError

    with pytest.raises(InterruptError):
        experiment.run(config, on_epoch=interrupt)


@pytest.mark.parametrize(("model", "start"), [("BPR", "epoch 1/2  loss "), ("EASE", "fitted  valid ")])
def test_the_log_counts_epochs_only_for_a_model_that_has_them(model, start, capsys):
    main(["-m", model, "-d", "sample", "--epochs=2"])
    assert capsys.readouterr().err.splitlines()[-1].startswith(start)


@pytest.mark.parametrize("stock", [False, True], ids=["plugin", "stock"])
@pytest.mark.parametrize("protocol", ["full", "sampled"])
@pytest.mark.parametrize("model", ["LightGCN", "NGCF", "SGL", "BPR", "EASE", "ItemKNN", "Pop"])
def test_the_command_runs_each_baseline(model, protocol, stock, capsys):
    write_atomic_file(
        "d", "inter", ID_HEADER, make_id_pairs(user_count=15, item_count=300, items_per_user=10)
    )
    options = [f"--protocol={protocol}", "--epochs", "1", "--result_file=out/r.json"]
    main(["-m", model, "-d", "d", *options, *["--stock"] * stock])
    result = json.loads(Path("out/r.json").read_text())
    assert (result["model"], result["protocol"], result["stock"]) == (model, protocol, stock)
    assert 0 <= result["test_result"]["ndcg@10"] <= result["test_result"]["hit@10"] <= 1
    assert ("mrr@10" in result["test_result"]) == stock
    assert result == RunResult.load(Path(result["run_dir"])).model_dump()
    assert result["run_dir"] in capsys.readouterr().out
    assert {path.name for path in Path().iterdir()} == {"dataset", "out", "saved"}


@pytest.mark.parametrize("model", ["FM", "GRU4Rec", "CKE"])
def test_models_that_are_not_general_run_as_stock(model, capsys):
    rows = [(*pair, index % 5 + 1, index) for index, pair in enumerate(make_id_pairs())]
    write_atomic_file("d", "inter", f"{ID_HEADER} rating:float timestamp:float", rows)
    write_atomic_file("d", "link", "item_id:token entity_id:token", [(f"i{item}", item) for item in range(9)])
    write_atomic_file(
        "d",
        "kg",
        "head_id:token relation_id:token tail_id:token",
        [(index, "r", index + 1) for index in range(9)],
    )
    options = ["--threshold={rating: 4}", "--load_col=None"]
    options += [] if model == "CKE" else ["--train_neg_sample_args=None"]
    main([f"--model={model}", "--dataset=d", "--epochs=1", "--MAX_ITEM_LIST_LENGTH=3", *options])
    printed = capsys.readouterr()
    assert "runs as stock" in printed.err
    assert ("auc" if model == "FM" else "mrr@10") in printed.out


def test_importing_a_sequential_model_leaves_anomaly_detection_off(monkeypatch):
    monkeypatch.delitem(sys.modules, "recbole.model.sequential_recommender.sine", raising=False)
    _import_built_in_class("SINE")
    assert not torch.is_anomaly_enabled()


def test_a_model_that_only_pretrains_is_tested_at_its_last_epoch():
    result = run_model("RaCT", pretrain_epochs=3, save_step=2, mlp_hidden_size=[8], latent_dimension=4)
    assert result.best_epoch == 3
    assert [bool(epoch.valid_result) for epoch in result.history] == [False, False, True]
    assert torch.load(Path(result.run_dir, "best.pth"))["epoch"] == 2


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(UserError, match=r"NCL needs the package faiss"):
        run_model("NCL")


@pytest.mark.parametrize("stock", [False, True])
def test_a_diverged_run_is_an_error(stock):
    with pytest.raises(DivergedError):
        run_model("BPR", stock=stock, learning_rate=1e30, epochs=5)


@pytest.mark.parametrize("model", [*PROJECT_MODELS, "SGL"])
def test_the_same_seed_gives_the_same_result_on_two_threads(model):
    settings = {"epochs": 1}
    if model == "H2OPlus":  # Fewer steps on tensors of the default sizes, which torch parallelizes.
        settings |= {"embedding_passes": 1, "ranker_passes": 1}
    torch.set_num_threads(2)
    try:
        first, second = run_model(model, **settings), run_model(model, **settings)
    finally:
        torch.set_num_threads(1)
    assert first.run_dir != second.run_dir
    assert get_losses_and_metrics(first) == get_losses_and_metrics(second)
    assert have_equal_weights(first, second)
    assert not have_equal_weights(first, run_model(model, seed=1, **settings))


def test_deterministic_kernels_are_on_for_training_steps_only():
    """Threads race too rarely on data this small for equal numbers to show it."""
    objects, modes = build_recbole_objects("BPR"), set()
    objects.model.user_embedding.weight.register_hook(
        lambda _: modes.add(torch.are_deterministic_algorithms_enabled())
    )
    objects.trainer.fit(objects.train, saved=False)
    assert modes == {True}
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_best_epoch_is_tested_and_not_the_last():
    result = run_model("LightGCN", learning_rate=0.3, epochs=30, stopping_step=1)
    assert len(result.history) == result.best_epoch + 2
    assert (
        result.test_result == run_model("LightGCN", learning_rate=0.3, epochs=result.best_epoch).test_result
    )


KILLED_RUN_SCRIPT = """
import os, signal
from recbole_h2o import experiment

config = experiment.configure("H2OGNN", "sample", overrides={"epochs": 5})
experiment.run(config, on_epoch=lambda epoch: epoch.epoch == 4 and os.kill(os.getpid(), signal.SIGKILL))
"""


def test_a_killed_run_resumes_to_the_same_result():
    assert run_python(KILLED_RUN_SCRIPT, OMP_NUM_THREADS="1").returncode == -signal.SIGKILL
    epochs = []
    resumed = experiment.run(
        configure_model("H2OGNN", epochs=5), on_epoch=lambda epoch: epochs.append(epoch.epoch)
    )
    uninterrupted = run_model("H2OGNN", epochs=5)
    assert epochs == [4, 5]
    assert get_losses_and_metrics(resumed) == get_losses_and_metrics(uninterrupted)
    assert have_equal_weights(resumed, uninterrupted)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("CoHet4Rec", {"eval_step": 2}),
        ("SGL", {}),
        ("BPR", {"learning_rate": 3}),
        ("RecVAE", {"hidden_dimension": 8, "latent_dimension": 4}),
        ("MultiVAE", {"total_anneal_steps": 9, "mlp_hidden_size": [8]}),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_result(model, settings):
    run_until_interrupted(configure_model(model, epochs=4, **settings), last_epoch=4)
    assert get_losses_and_metrics(run_model(model, epochs=4, **settings)) == get_losses_and_metrics(
        run_model(model, epochs=4, **settings)
    )


def test_a_full_disk_corrupts_no_checkpoint(monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(epoch):
        if epoch.epoch == 2:
            monkeypatch.setattr("os.fsync", raise_disk_full)

    with pytest.raises(OSError, match=r"No space left.*\.pth"):
        experiment.run(configure_model("BPR", epochs=3), on_epoch=fill_disk)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    (run_directory,) = Path("saved").iterdir()
    assert read_checkpoint(run_directory / "best.pth", torch.device("cpu"))["epoch"] == 0
    assert not list(run_directory.glob(".*.partial"))
    assert get_losses_and_metrics(run_model("BPR", epochs=3)) == get_losses_and_metrics(
        run_model("BPR", epochs=3)
    )


def test_concurrent_identical_runs_use_separate_directories():
    inner = []
    outer = experiment.run(
        configure_model("BPR"), on_epoch=lambda epoch: inner or inner.append(run_model("BPR"))
    )
    assert inner[0].run_dir != outer.run_dir
    assert get_losses_and_metrics(inner[0]) == get_losses_and_metrics(outer)


def test_changed_data_does_not_resume_the_old_run():
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    config = configure_model("BPR", "d")
    run_until_interrupted(config, last_epoch=2)
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs()[1:])
    epochs = []
    experiment.run(config, on_epoch=lambda epoch: epochs.append(epoch.epoch))
    assert epochs == [1, 2]


@pytest.mark.parametrize(
    ("model", "stock"), [*((name, False) for name in [*PROJECT_MODELS, "EASE", "MultiDAE"]), ("BPR", True)]
)
def test_a_results_settings_give_the_same_run_again(model, stock, caplog):
    protocol = "sampled" if stock else "full"
    result = run_model(model, stock=stock, epochs=1, protocol=protocol, **get_single_pass_settings(model))
    settings = RunResult.load(Path(result.run_dir)).settings
    Path("again.json").write_text(json.dumps(settings))
    for arguments in ({"overrides": settings}, {"config_files": ["again.json"]}):
        again = experiment.configure(stock=stock, **arguments)
        assert result.run_dir.endswith(experiment.compute_run_key(again, result.data_fingerprint))
    assert "does not use" not in caplog.text


def test_newer_formats_and_corrupt_files_are_rejected():
    run_directory = Path(run_model("BPR").run_dir)
    torch.save(
        torch.load(run_directory / "best.pth", weights_only=True) | {"format_version": 99, "config": 0}, "new"
    )
    checkpoint_bytes = (run_directory / "best.pth").read_bytes()
    truncated = [
        (checkpoint_bytes[:length], "damaged")
        for length in (0, 3, 999, 5000, len(checkpoint_bytes) // 2, len(checkpoint_bytes) - 9)
    ]
    for content, message in [(Path("new").read_bytes(), "version 99"), *truncated]:
        (run_directory / "best.pth").write_bytes(content)
        with pytest.raises(UserError, match=message):
            experiment.open_run(run_directory)
    for text, message in (('{"format_version": 99}', "version 99"), ("{", "damaged")):
        (run_directory / "result.json").write_text(text)
        with pytest.raises(UserError, match=message):
            experiment.open_run(run_directory)


@pytest.mark.parametrize("error", [RuntimeError("can't allocate memory"), OSError(errno.EIO, "I/O error")])
def test_a_read_error_is_not_reported_as_a_corrupt_checkpoint(error, monkeypatch):
    run_directory = Path(run_model("BPR").run_dir)
    monkeypatch.setattr(torch, "load", Mock(side_effect=error))
    with pytest.raises(type(error)):
        experiment.open_run(run_directory)


WHEEL_RUN_SCRIPT = """
import sys
sys.path.insert(0, "installed")
import recbole_h2o.cli.run_recbole as command

assert "installed" in command.__file__ and not {"torch", "pandas"} & set(sys.modules)
command.main(["--model=H2OGNN", "--dataset=sample", "--epochs=1", "--result_file=r.json"])
assert "ray" not in sys.modules
"""


def test_the_wheel_runs_outside_the_checkout_and_holds_no_converted_dataset(tmp_path):
    source = tmp_path / "source"
    write_atomic_file("private", "inter", ID_HEADER, make_id_pairs(), root=source / "atomic_data")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    for name in ("recbole_h2o", "properties", "tune", "atomic_data/sample"):
        shutil.copytree(REPOSITORY / name, source / name)
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(source))
    (path,) = builder.build(directory=str(tmp_path), versions=["standard"])
    shutil.rmtree(source)
    with zipfile.ZipFile(path) as wheel:
        assert [Path(name).name for name in wheel.namelist() if name.endswith(".inter")] == ["sample.inter"]
        wheel.extractall("installed")
    process = run_python(WHEEL_RUN_SCRIPT)
    assert process.returncode == 0, process.stderr
    assert "installed" in json.loads(Path("r.json").read_text())["settings"]["data_path"]
