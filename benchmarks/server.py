"""Load `recbole-h2o serve` on loopback, beside a FastAPI endpoint that returns a constant.

    python benchmarks/server.py BUNDLE [--seconds S] [--connections N] [--workers N] [--refreshes N]

Each connection sends its next request when the last is answered, for a random user or 5 random items.
So a latency includes the wait for the other connections: use --connections 1 for the latency alone.
Under the load of the first case, a copy of the bundle is then replaced as a refresh replaces it, without
the training. Memory is the proportional set size of all the server's processes, and needs Linux.
"""

import argparse
import asyncio
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from fastapi import FastAPI
from harness import find_executable, write_results

constant_app = FastAPI()


@constant_app.post("/constant")
async def get_constant() -> dict[str, int]:
    return {"value": 1}


class Server(NamedTuple):
    port: int
    processes: list[psutil.Process]
    log_path: Path

    def wait_for_log(self, text: str, count: int) -> None:
        deadline = time.monotonic() + 600
        while (log := self.log_path.read_text()).count(text) < count:
            if time.monotonic() > deadline or self.processes[0].status() == psutil.STATUS_ZOMBIE:
                sys.exit(log)
            time.sleep(0.1)

    def get_cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def get_memory_mb(self) -> int:
        return round(sum(process.memory_full_info().pss for process in self.processes) / 2**20)

    def get_weights_mb(self) -> dict[str, int]:
        """Return the mapped weights' size summed over the workers, and what they occupy together."""
        regions = [region for process in self.processes for region in process.memory_maps()]
        regions = [region for region in regions if ".safetensors" in region.path]
        return {key: round(sum(getattr(region, key) for region in regions) / 2**20) for key in ("rss", "pss")}


@contextmanager
def start_server(command: list[Any], worker_count: int, log_path: Path) -> Iterator[Server]:
    arguments = [*command, "--host", "127.0.0.1", "--port", 0, "--workers", worker_count]
    with log_path.open("w") as log:
        process = psutil.Popen(list(map(str, arguments)), stdout=log, stderr=subprocess.STDOUT)
    try:
        server = Server(0, [process], log_path)
        server.wait_for_log("startup complete", worker_count)
        server.wait_for_log("http://", 1)
        port = int(re.findall(r"http://127.0.0.1:(\d+)", log_path.read_text())[0])
        yield Server(port, [process, *process.children()], log_path)
    finally:
        process.terminate()
        process.wait()


def measure_load(
    server: Server, path: str, bodies: list[Any], connection_count: int, is_finished: Callable[[], bool]
) -> dict[str, float]:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "
    requests = [f"{head}{len(body)}\r\n\r\n{body}".encode() for body in map(json.dumps, bodies)]
    latencies: list[float] = []
    failures: list[bytes] = []

    async def send_requests(index: int) -> None:  # A dropped connection raises, and ends the benchmark.
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        while not is_finished():
            start = time.perf_counter()
            writer.write(requests[(index := index + connection_count) % len(requests)])
            headers = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"content-length: (\d+)", headers)[0]))
            latencies.append(time.perf_counter() - start)
            if not headers.startswith(b"HTTP/1.1 200"):
                failures.append(headers)
        writer.close()

    async def run_connections() -> None:
        await asyncio.gather(*map(send_requests, range(connection_count)))

    start, cpu_start = time.perf_counter(), server.get_cpu_seconds()
    asyncio.run(run_connections())
    return {
        "requests": len(latencies),
        "failed": len(failures),
        "per_second": round(len(latencies) / (time.perf_counter() - start)),
        **{f"p{q}_ms": round(1e3 * float(np.percentile(latencies, q)), 2) for q in (50, 99)},
        "max_ms": round(1e3 * max(latencies), 1),
        "server_cpu_ms": round(1e3 * (server.get_cpu_seconds() - cpu_start) / len(latencies), 3),
    }


def build_cases(users: list[str], items: list[str]) -> dict[str, tuple[str, list[Any]]]:
    random = np.random.default_rng(0)
    user_ids = random.choice(users, 10_000).tolist()
    baskets = random.choice(items, (len(user_ids), 5)).tolist()
    return {
        "known user": ("/recommendations", [{"user_id": user} for user in user_ids]),
        "known user, filtered": (
            "/recommendations",
            [{"user_id": user, "exclude_items": ids} for user, ids in zip(user_ids, baskets, strict=True)],
        ),
        "basket": ("/basket", [{"basket": basket} for basket in baskets]),
        "related": ("/related", [{"item_id": basket[0]} for basket in baskets]),
    }


def main() -> None:
    # Only now, so that the constant endpoint's process does not import torch.
    from recbole_h2o.serving.bundle import replace_bundle
    from recbole_h2o.serving.loader import load_snapshot

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--connections", type=int, default=4)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--refreshes", type=int, default=10)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    snapshot, worker_count = load_snapshot(arguments.bundle), arguments.workers
    if not snapshot.stored_lists:
        sys.exit("The bundle has no stored lists. Export it again.")
    cases = build_cases(snapshot.data.users[1:], snapshot.data.items[1:])
    results: dict[str, Any] = {}

    def measure_case(server: Server, path: str, bodies: list[Any]) -> dict[str, float]:
        end = time.monotonic() + arguments.seconds
        return measure_load(server, path, bodies, arguments.connections, lambda: time.monotonic() > end)

    def refresh_repeatedly(server: Server, bundle: Path) -> list[int]:
        memory_mb = []
        for index in range(arguments.refreshes):
            snapshot.stored_lists.scores[0, -1] -= 1  # It gives the weights file another checksum.
            replace_bundle(snapshot, bundle)
            server.wait_for_log("Serving ", (index + 2) * worker_count)
            time.sleep(3)  # The previous model is freed after the log line.
            memory_mb.append(server.get_memory_mb())
        return memory_mb

    with tempfile.TemporaryDirectory() as directory:
        bundle, log_path = (
            shutil.copytree(arguments.bundle, Path(directory, "bundle")),
            Path(directory, "log"),
        )
        command = [find_executable("uvicorn"), "server:constant_app", "--app-dir", Path(__file__).parent]
        with start_server([*command, "--no-access-log"], worker_count, log_path) as server:
            results["constant"] = measure_case(server, "/constant", cases["known user"][1])
        start = time.perf_counter()
        with start_server(
            [find_executable("recbole-h2o"), "serve", bundle], worker_count, log_path
        ) as server:
            results["startup_seconds"] = round(time.perf_counter() - start, 1)
            results |= {name: measure_case(server, *case) for name, case in cases.items()}
            results["rate_ratio"] = results["known user"]["per_second"] / results["constant"]["per_second"]
            results |= {"memory_mb": server.get_memory_mb(), "mapped_weights_mb": server.get_weights_mb()}
            if arguments.refreshes:
                with ThreadPoolExecutor(1) as pool:
                    refreshes = pool.submit(refresh_repeatedly, server, bundle)
                    results["during refreshes"] = measure_load(
                        server, *cases["known user"], arguments.connections, refreshes.done
                    )
                results["memory_mb_after_each_refresh"] = refreshes.result()
    for name, value in results.items():
        print(f"{name}: {value}")
    description = snapshot.description
    write_results(f"server-{description.model}-{description.dataset}", results, arguments.output)


if __name__ == "__main__":
    main()
