"""The cases of commands.py, in groups. Each sets a command or a call beside a reference."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from command_inputs import CONVERSIONS, QUERY_COUNT, SIDE_TABLES, Workspace
from convert import PANDAS
from harness import Usage, find_executable

MODELS = ("LightGCN", "H2OPlus", "H2OGNN", "CoHet4Rec")
BASELINES = ("ChebyCF", "IALS", "XSimGCL", "SHT", "MHCN", "DiffNet", "DGNN")
K = 20
BENCHMARKS = Path(__file__).resolve().parent

READ_SCRIPT = "import sys, pandas; [pandas.read_csv(path, sep='\\t') for path in sys.argv[1:]]"
COPY_SCRIPT = "import sys, shutil, torch; shutil.copytree(sys.argv[1], 'copies/' + sys.argv[1])"
RANK_SCRIPT = f"""import sys, torch
users, items = (torch.randn(int(count), 128) for count in sys.argv[1:])
for batch in users.split(256): (batch @ items.T).topk({K})"""


class Case(NamedTuple):
    name: str
    reference_name: str
    reference: Usage
    ours: Usage


def compare_conversion(workspace: Workspace, name: str, dataset: str) -> Case:
    reference = workspace.measure_python(PANDAS, CONVERSIONS[dataset].split()[0], "copy.tsv")
    return Case(name, "pandas: read and write the rows", reference, workspace.measure_conversion(dataset))


def compare_with_product(workspace: Workspace, name: str, ours: Usage, query_count: int) -> Case:
    reference = workspace.measure_python(RANK_SCRIPT, query_count, workspace.size.items)
    return Case(name, "import torch, one product, top-k", reference, ours)


def compare_with_copy(workspace: Workspace, name: str, ours: Usage, directory: object) -> Case:
    return Case(name, "import torch, copy the files", workspace.measure_python(COPY_SCRIPT, directory), ours)


def compare_request(workspace: Workspace, name: str, path: object, options: str, query_count: int) -> Case:
    ours = workspace.measure_cli(f"recommend {path} {options} --out lists.csv")
    return compare_with_product(workspace, f"recommend {name}", ours, query_count)


def compare_with_reading(workspace: Workspace, model: str, dataset: str) -> Case:
    paths = sorted(workspace.get_dataset_directory(dataset).glob("*.inter"))
    reference = workspace.measure_python("import torch;" + READ_SCRIPT, *paths)
    ours = workspace.measure_run(model, dataset)
    return Case(f"run_recbole, {model}", "import torch; pandas: read the files", reference, ours)


def compare_with_run_by_time(workspace: Workspace, name: str, ours: Usage) -> Case:
    return Case(name, "run_recbole, H2OPlus by time", workspace.measure_run("H2OPlus", "by-time"), ours)


def sum_run_usage(workspace: Workspace, directory: object) -> Usage:
    runs = workspace.load_results(directory)
    return Usage(sum(run.timings["total"] for run in runs), max(run.peak_memory_mb for run in runs))


def measure_script(workspace: Workspace, script: str, *arguments: object) -> dict[str, Usage]:
    """Run `script`, which writes the usage of each of its phases to its last argument."""
    workspace.measure_once(sys.executable, BENCHMARKS / script, *arguments, "phases.json")
    usages = json.loads((workspace.directory / "phases.json").read_text())
    return {phase: Usage(*usage) for phase, usage in usages.items()}


def iter_data_cases(workspace: Workspace) -> Iterator[Case]:
    reference = workspace.measure_python("import typer")
    yield Case("start-up (--help)", "import typer", reference, workspace.measure_cli("--help"))
    yield compare_conversion(workspace, "convert", "ratio")
    yield compare_conversion(workspace, "convert, by time", "by-time")
    directory = workspace.get_dataset_directory("ratio")
    paths = [path for path in directory.iterdir() if path.suffix in (".inter", ".net", ".item")]
    reference = workspace.measure_python(READ_SCRIPT, *paths)
    yield Case("inspect", "pandas: read the files", reference, workspace.measure_cli("inspect ratio"))


def iter_phase_cases(workspace: Workspace) -> Iterator[Case]:
    def measure_phases(model: str, side: str) -> dict[str, Usage]:
        data_path = workspace.get_dataset_directory("ratio").parent
        return measure_script(workspace, "phases.py", model, "ratio", data_path, side)

    stock = measure_phases("LightGCN", "stock")
    for model in (*MODELS, *BASELINES):
        ours = measure_phases(model, "ours" if model in MODELS else "epoch only")
        load_usage = ours.pop("load")
        if model == "LightGCN":
            yield Case("load", "stock RecBole", stock["load"], load_usage)
        for phase, usage in ours.items():
            yield Case(f"{phase}, {model}", "stock LightGCN", stock[phase], usage)


def iter_leaderboard_cases(workspace: Workspace) -> Iterator[Case]:
    workspace.measure_conversion("ratio")
    options = f"--models {workspace.size.leaderboard_models} --seeds 1 --set epochs={workspace.size.epochs}"
    ours = workspace.measure_cli(f"leaderboard --dataset ratio {options} --out board --runs runs")
    yield Case("leaderboard", "its runs alone", sum_run_usage(workspace, "runs"), ours)


def iter_sweep_cases(workspace: Workspace) -> Iterator[Case]:
    workspace.measure_conversion("ratio")
    options = f"--trials {workspace.size.trials} --workers 2 --no-prune --set epochs={workspace.size.epochs}"
    ours = workspace.measure_cli(f"tune --model H2OPlus --dataset ratio {options} --out sweep")
    trials = json.loads((workspace.directory / "sweep" / "sweep.json").read_text())["trials"]
    (best_run,) = workspace.load_results("sweep/trials")
    reference = Usage(sum(trial["seconds"] for trial in trials) / 2, 2 * best_run.peak_memory_mb)
    yield Case("sweep", "its trials alone, two at once", reference, ours)


def iter_run_cases(workspace: Workspace) -> Iterator[Case]:
    yield compare_with_reading(workspace, "RecentPop", "by-time")
    ours = workspace.measure_run("H2OPlus", "by-time")
    reference = sum_run_usage(workspace, "H2OPlus-by-time")
    yield Case("run_recbole, H2OPlus by time", "its run alone", reference, ours)


def iter_request_cases(workspace: Workspace) -> Iterator[Case]:
    size, bundle = workspace.size, workspace.get_bundle("by-time")
    run = workspace.get_run_directory("H2OPlus", "by-time")
    yield compare_request(workspace, "--all, from a run", run, f"--all --k {K}", size.users)
    requests = {
        "--all, from a bundle": ("--all", size.users),
        "--all --items-file": ("--all --items-file stock.csv", size.users),
        "--all, with three rules": ("--all --max-per brand=2 --boost margin=1 --diversity 0.5", size.users),
        "--baskets": ("--baskets baskets.csv", QUERY_COUNT),
        "--similar-to-all": ("--similar-to-all", size.items),
        "--users-for, 100 items": (
            f"--users-for {','.join(f'i{index}' for index in range(100))}",
            size.users,
        ),
        "--similar-users, 100 users": (
            f"--similar-users {','.join(f'u{index}' for index in range(100))}",
            100,
        ),
    }
    for name, (options, query_count) in requests.items():
        yield compare_request(workspace, name, bundle, f"{options} --k {K}", query_count)
    yield compare_request(workspace, "--pairs", bundle, "--pairs pairs.csv", QUERY_COUNT)


def measure_time_to_ready(workspace: Workspace, *command: object) -> Usage:
    from server import start_server  # Only this group needs the extra `serve`.

    start = time.perf_counter()
    with start_server(list(command), 1, workspace.directory / "server.log") as server:
        memory_mb = sum(process.memory_info().rss for process in server.processes) / 2**20
        return Usage(time.perf_counter() - start, memory_mb, server.get_cpu_seconds())


def iter_bundle_cases(workspace: Workspace) -> Iterator[Case]:
    run, bundle = workspace.get_run_directory("H2OPlus", "by-time"), workspace.get_bundle("by-time")
    ours = workspace.measure_export("by-time")
    yield compare_with_product(workspace, "export, with stored lists", ours, workspace.size.users)
    ours = workspace.measure_cli(f"export {run} --no-stored-lists --out refreshed")
    yield compare_with_copy(workspace, "export --no-stored-lists", ours, run)
    ours = workspace.measure_cli(f"export {bundle} --user-vectors users.parquet --item-vectors items.parquet")
    yield compare_with_copy(workspace, "export vectors", ours, bundle)
    ours = workspace.measure_cli(f"refresh refreshed shop.csv {SIDE_TABLES}")
    yield compare_with_run_by_time(workspace, "refresh, without stored lists", ours)
    ours = workspace.measure_cli("refresh refreshed --rollback")
    yield compare_with_copy(workspace, "refresh --rollback", ours, bundle)
    constant_server = [find_executable("uvicorn"), "server:constant_app", "--app-dir", BENCHMARKS]
    yield Case(
        "serve, until ready",
        "uvicorn with a constant endpoint, and no torch",
        measure_time_to_ready(workspace, *constant_server),
        measure_time_to_ready(
            workspace, find_executable("recbole-h2o"), "serve", workspace.directory / bundle
        ),
    )


def iter_python_cases(workspace: Workspace) -> Iterator[Case]:
    usages = measure_script(workspace, "python_interface.py", workspace.get_bundle("by-time"))
    reference_names = {
        "convert_frames": "pandas: write the rows",
        "load, and a first list": "safetensors: read the weights",
        "recommend, all users": "one product, top-k",
    }
    for name, reference_name in reference_names.items():
        yield Case(f"Python: {name}", reference_name, usages[f"reference for {name}"], usages[name])


def iter_feature_cases(workspace: Workspace) -> Iterator[Case]:
    yield compare_conversion(workspace, "convert --item-features", "features")
    ours = workspace.measure_run("H2OPlus", "features")
    yield compare_with_run_by_time(workspace, "run_recbole, H2OPlus with item features", ours)


def iter_next_order_cases(workspace: Workspace) -> Iterator[Case]:
    yield compare_conversion(workspace, "convert --split last-order", "next-order")
    yield compare_with_reading(workspace, "PersonalPop", "next-order")
    ours = workspace.measure_run("TIFUKNN", "next-order")
    yield compare_with_product(workspace, "run_recbole, TIFUKNN", ours, 2 * workspace.size.users)
    ours = workspace.measure_run("H2OPlus", "next-order")
    yield compare_with_run_by_time(workspace, "run_recbole, H2OPlus for the next order", ours)
    run, options = workspace.get_run_directory("H2OPlus", "next-order"), f"--all --seen only --k {K}"
    yield compare_request(workspace, "--all --seen only", run, options, workspace.size.users)


def iter_next_item_cases(workspace: Workspace) -> Iterator[Case]:
    yield compare_conversion(workspace, "convert --split leave-one-out", "next-item")
    ours = workspace.measure_run("H2OPlus", "next-item")
    yield compare_with_run_by_time(workspace, "run_recbole, H2OPlus for the next item", ours)
    data_path = workspace.get_dataset_directory("sequences").parent
    options = [
        "--dataset",
        "sequences",
        "--data_path",
        data_path,
        "--stock_steps",
        2,
        "--output",
        "sasrec.json",
    ]
    workspace.measure_once(sys.executable, BENCHMARKS / "sasrec.py", *options)
    wall, cpu = json.loads((workspace.directory / "sasrec.json").read_text())["results"]
    usages = (Usage(wall[key], None, cpu[key]) for key in ("reference_seconds", "our_seconds"))
    yield Case("epoch, SASRec, at most 100,000 rows", "stock SASRec, scaled from 2 steps", *usages)


GROUPS = {
    "data": iter_data_cases,
    "runs": iter_run_cases,
    "requests": iter_request_cases,
    "bundles": iter_bundle_cases,
    "python": iter_python_cases,
    "features": iter_feature_cases,
    "next-order": iter_next_order_cases,
    "next-item": iter_next_item_cases,
    "phases": iter_phase_cases,
    "leaderboard": iter_leaderboard_cases,
    "sweep": iter_sweep_cases,
}
