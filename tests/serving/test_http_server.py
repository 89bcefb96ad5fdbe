"""The real server, as `recbole-h2o serve` starts it on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import httpx
import psutil
import pytest
import uvicorn
from http_helpers import assert_same_list, create_client
from run_helpers import run_model
from sequence_helpers import convert_histories, make_histories
from typer.testing import CliRunner

import recbole_h2o
from recbole_h2o.cli.app import app
from recbole_h2o.errors import UserError
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.serving.bundle import read_bundle_version, replace_bundle
from recbole_h2o.serving.http.config import API_KEY_VARIABLE, CONFIG_VARIABLE
from recbole_h2o.serving.http.schemas import MAX_BASKET_SIZE, MAX_BODY_BYTES, MAX_EXPLAINED_K, MAX_K
from recbole_h2o.serving.loader import load_snapshot

API_KEY = "a-key-of-sixteen-characters"
# A new connection for each request reaches both workers.
HEADERS = {"Authorization": f"Bearer {API_KEY}", "Connection": "close"}
# A None entry makes an import fail. Spawned workers run this line too.
SCRIPT = """import sys; sys.modules.update(recbole=None, ray=None)
from recbole_h2o.cli.app import main
if __name__ == "__main__": main()
"""


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.fixture(scope="module")
def bundle(train_on_demo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("http") / "bundle"
    recbole_h2o.load(train_on_demo("H2OPlus").run_dir).export(directory)
    return directory


@pytest.fixture(scope="module")
def recommender(bundle):
    return recbole_h2o.load(bundle)


@pytest.fixture(scope="module")
def server(bundle):
    """Two workers with an API key, on a copy of `bundle`. Tests share them, since a start is slow."""
    script, log_path, key_path, temporary_directory, directory = (
        bundle.with_name(name) for name in ("main.py", "log", "key", "tmp", "served")
    )
    script.write_text(SCRIPT)
    key_path.write_text(f"{API_KEY}\r\n", "utf-8-sig")
    temporary_directory.mkdir()
    shutil.copytree(bundle, directory)
    options = ["--port", 0, "--workers", 2, "--poll-seconds", 0.1, "--api-key-file", key_path]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, script, "serve", directory, *map(str, options)],
            stdout=log,
            stderr=log,
            env=os.environ | {"TMPDIR": str(temporary_directory)},
        )

    def find_url():
        assert process.poll() is None, log_path.read_text()
        text = log_path.read_text()
        return text.count("startup complete") == 2 and re.search(r"http://127.0.0.1:\d+", text)

    try:
        url = wait_until(find_url)[0]
        with httpx.Client(base_url=url, headers=HEADERS, trust_env=False, timeout=60) as client:
            yield SimpleNamespace(client=client, log_path=log_path, directory=directory, pid=process.pid)
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    assert process.returncode == 0
    assert not list(temporary_directory.glob("recbole-h2o-*"))


@pytest.fixture
def invoke_serve(monkeypatch, tmp_path):
    """A function that runs the command in this process, whose global state it restores."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    environment = {CONFIG_VARIABLE: "", "OMP_NUM_THREADS": "1", API_KEY_VARIABLE: None}
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda directory: CliRunner().invoke(app, ["serve", str(directory), "--port", "0"], env=environment)
    signal.signal(signal.SIGTERM, handler)


def test_each_endpoint_equals_its_python_call(server, recommender):
    user, items, recommend = recommender.users[3], recommender.items, recommender.recommend
    basket, rules = items[5:8], {"max_per": {"category": 1}, "diversity": 0.5}
    top_items = list(recommend(user)["item_id"])
    cases = [
        ("/recommendations", {"user_id": user}, recommend(user)),
        ("/recommendations", {}, recommend(history=[])),
        ("/recommendations", {"user_id": user, "k": 3, "explain": True}, recommend(user, k=3, explain=True)),
        ("/recommendations", {"user_id": user, "rules": rules}, recommend(user, rules=rules)),
        ("/recommendations", {"user_id": user, "items": items[::2]}, recommend(user, items=items[::2])),
        (
            "/recommendations",
            {"user_id": user, "exclusions": top_items[:2]},
            recommend(user, exclusions={user: top_items[:2]}),
        ),
        ("/basket", {"basket": basket, "rules": rules}, recommend(history=basket, rules=rules)),
        ("/basket", {"user_id": user, "basket": basket}, recommend(user, history=basket)),
        ("/buy-again", {"user_id": user}, recommend(user, seen="only")),
        (
            "/rank",
            {"user_id": user, "items": items[:30]},
            recommend(user, items=items[:30], k=30, seen="include"),
        ),
        ("/related", {"item_id": items[0], "rules": rules}, recommender.similar_to(items[0], rules=rules)),
    ]
    for path, body, expected in cases:
        assert_same_list(server.client.post(path, json=body), expected)
    description = server.client.get("/model").json()
    assert (description["description"]["model"], description["item_count"]) == ("H2OPlus", len(items))
    paths = server.client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/health", "/model", *(path for path, *_ in cases)}
    assert server.client.get("/docs").status_code == 200


def test_unknown_ids_behave_as_in_recommend_and_are_not_logged(server, recommender):
    body = {"user_id": "secret-user", "basket": ["secret-item", recommender.items[0]]}
    response = server.client.post("/basket?secret-query", json=body)
    assert_same_list(response, recommender.recommend("secret-user", history=body["basket"]))
    assert response.json()["unknown"] == {"users": ["secret-user"], "history": ["secret-item"]}
    response = server.client.post("/basket", json=body | {"strict": True})
    assert response.status_code == 422 and "Unknown user 'secret-user'" in response.json()["detail"]
    assert "secret" not in server.log_path.read_text()


@pytest.mark.parametrize(
    "path, content, cause",
    [
        (
            "/recommendations",
            json.dumps({"k": MAX_K + 1}),
            f"k: Input should be less than or equal to {MAX_K}",
        ),
        ("/recommendations", '{"k": NaN}', "k: Input should be a valid integer"),
        ("/recommendations", '{"k": true}', "k: Input should be a valid integer"),
        ("/recommendations", '{"user": "1"}', "user: Extra inputs"),
        ("/recommendations", '{"user_id": " "}', "user_id"),
        ("/recommendations", r'{"user_id": "\ud800"}', "Invalid JSON"),
        ("/recommendations", '{"categories": ["no such"]}', "Unknown category 'no such'"),
        ("/recommendations", '{"rules": {"boost": {"nothing": 1}}}', "nothing"),
        ("/recommendations", '{"at": "soon"}', "at"),
        ("/recommendations", '{"exclusions": ["1"]}', "user_id"),
        ("/recommendations", '{"k": ', "JSON"),
        ("/basket", json.dumps({"basket": ["1"] * (MAX_BASKET_SIZE + 1)}), f"at most {MAX_BASKET_SIZE}"),
        ("/basket", "[" * 10_000, "Invalid JSON"),
        ("/basket", json.dumps({"rules": {"max_per": dict.fromkeys(range(101), 1)}}), "at most 100 columns"),
        ("/recommendations", json.dumps({"k": MAX_EXPLAINED_K + 1, "explain": True}), "with explain"),
        ("/rank", json.dumps({"explain": True, "items": [*range(MAX_EXPLAINED_K + 1)]}), "with explain"),
        ("/recommendations", '{"at": 1767225600000}', "not milliseconds"),
        ("/recommendations", r'{"user_id": "\u001c"}', "user_id"),
        ("/buy-again", "{}", "user_id: Field required"),
    ],
    ids=lambda value: value[:25],
)
def test_bad_input_gets_422_with_the_cause(server, path, content, cause):
    response = server.client.post(path, content=content)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_a_large_body_is_rejected_before_it_is_sent(server):
    connection = HTTPConnection("127.0.0.1", server.client.base_url.port, timeout=60)
    connection.request("POST", "/basket", headers=HEADERS | {"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert connection.getresponse().status == 413
    connection.close()
    chunks = iter([b" " * MAX_BODY_BYTES, b"{}"])
    response = server.client.post("/basket", content=chunks, headers={"Connection": "keep-alive"})
    assert response.status_code == 413 and f"{MAX_BODY_BYTES:,}" in response.json()["detail"]


def test_by_default_one_worker_answers_only_loopback_host_headers(
    bundle, invoke_serve, tmp_path, monkeypatch
):
    expected = {"localhost:80": 200, "[::1]:80": 200, "shop.example": 403, "127.0.0.1.example": 403}
    status_codes, run_main_loop = {}, uvicorn.Server.main_loop

    async def send_requests(server):
        host, port = server.servers[0].sockets[0].getsockname()
        assert host == "127.0.0.1"
        async with httpx.AsyncClient(base_url=f"http://{host}:{port}", trust_env=False, timeout=60) as client:
            for name in expected:
                status_codes[name] = (await client.get("/model", headers={"Host": name})).status_code
        signal.raise_signal(signal.SIGTERM)
        await run_main_loop(server)

    monkeypatch.setattr(uvicorn.Server, "main_loop", send_requests)
    assert invoke_serve(bundle).exit_code == 0
    assert status_codes == expected
    assert not list(tmp_path.glob("recbole-h2o-*"))


def test_a_missing_or_wrong_key_gets_401(server):
    assert server.client.get("/health", headers={"Authorization": ""}).json()["status"] == "ready"
    for headers in ({}, {"Authorization": f"Bearer {API_KEY}x"}, {"Authorization": b"Bearer \xff"}):
        request = httpx.Request("POST", server.client.base_url.join("/basket"), headers=headers)
        assert server.client.send(request).status_code == 401


@pytest.mark.parametrize(
    "host, api_key, message",
    [
        *((host, None, "needs an API key") for host in ("0.0.0.0", "::", "", "192.0.2.1", "shop.example")),
        ("0.0.0.0", "", "16 or more"),
        ("127.0.0.1", "short", "16 or more"),
    ],
)
def test_other_addresses_need_a_key(host, api_key, message, monkeypatch):
    monkeypatch.setattr(uvicorn, "run", lambda *_, **__: pytest.fail("The server was started."))
    result = CliRunner().invoke(app, ["serve", "bundle", "--host", host], env={API_KEY_VARIABLE: api_key})
    assert isinstance(result.exception, UserError) and message in str(result.exception)


@pytest.mark.parametrize(
    "directory, message", [("missing", "is not a bundle"), (None, r"KeyError \(--log-ids")]
)
def test_a_load_error_is_reported_before_the_server_listens(
    directory, message, bundle, invoke_serve, monkeypatch
):
    monkeypatch.setattr("recbole_h2o.serving.http.live_bundle.load_bundle", lambda *_: {}["id"])
    result = invoke_serve(directory or bundle)
    assert isinstance(result.exception, UserError) and re.search(message, str(result.exception))


@pytest.mark.parametrize("logs_ids", [False, True])
def test_an_internal_error_is_logged_without_ids_by_default(bundle, logs_ids, caplog, monkeypatch):
    client, live_bundle = create_client(bundle, logs_ids=logs_ids)
    monkeypatch.setattr(live_bundle.current.recommender, "stream", lambda user, **_: {}[user])
    assert client.post("/recommendations", json={"user_id": "secret-user"}).status_code == 500
    assert "KeyError" in caplog.text and ("secret-user" in caplog.text) == logs_ids


def test_a_new_version_that_cannot_score_is_not_served(train_on_demo, monkeypatch):
    def fail(*_):
        raise UserError("The model cannot score.")

    recbole_h2o.load(train_on_demo("ItemKNN").run_dir).export("bundle")
    client, live_bundle = create_client("bundle")
    expected = client.post("/recommendations", json={}).json()
    replace_bundle(load_snapshot(Path(train_on_demo("RecentPop").run_dir)), Path("bundle"))
    monkeypatch.setattr(InferencePipeline, "iter_top_k", fail)
    live_bundle._reload()
    assert client.get("/health").json()["is_stale"]
    assert client.post("/recommendations", json={}).json() == expected


@pytest.mark.parametrize("model", ["SASRec", "sequence_helpers:MarkovChain"])
def test_a_sequential_model_reads_the_basket_in_order(model):
    convert_histories(make_histories())
    reference = model if ":" in model else None
    recbole_h2o.load(run_model(model, "cycle", data_path="dataset", epochs=1).run_dir, reference).export(
        "bundle"
    )
    (client, _), recommender = create_client("bundle", reference), recbole_h2o.load("bundle", reference)
    responses = []
    for user, basket in [(None, [1, 2, 3]), (None, [3, 2, 1]), ("7", [2, 1, 2])]:
        responses.append(client.post("/basket", json={"user_id": user, "basket": basket}))
        assert_same_list(responses[-1], recommender.recommend(user, history=basket))
    assert responses[0].json() != responses[1].json()


def test_a_bundle_of_an_earlier_release_is_served():
    shutil.unpack_archive(Path(__file__).parents[1] / "storage" / "bundles" / "0.3.0.zip")
    (client, _), recommender = create_client("bundle"), recbole_h2o.load("bundle")
    response = client.post("/recommendations", json={"user_id": recommender.users[0], "k": 5})
    assert_same_list(response, recommender.recommend(all_users=True, k=5)[:5])


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the processes' memory maps.")
def test_workers_share_one_mapping_of_the_weights(server):
    paths = [region.path for child in psutil.Process(server.pid).children() for region in child.memory_maps()]
    first_path, second_path = (path for path in paths if path.endswith(".safetensors"))
    assert first_path == second_path


def test_workers_follow_the_bundle_without_dropping_a_request(server, recommender, train_on_demo):
    client, directory, user, should_stop = server.client, server.directory, recommender.users[0], Event()
    expected = {read_bundle_version(directory): recommender.recommend(user)}

    def send_requests():
        responses = []
        while not should_stop.wait(0.05):
            responses.append(client.post("/recommendations", json={"user_id": user}))
        return responses

    def wait_for_log(text, count):
        wait_until(lambda: server.log_path.read_text().count(text) >= count)
        final_responses.append(client.post("/recommendations", json={"user_id": user}))

    with ThreadPoolExecutor(1) as pool:
        load, final_responses = pool.submit(send_requests), []
        try:
            replace_bundle(load_snapshot(Path(train_on_demo("RecentPop").run_dir)), directory)
            expected[read_bundle_version(directory)] = recbole_h2o.load(directory).recommend(user)
            wait_for_log("Serving RecentPop", 2)
            recbole_h2o.refresh(directory, rollback=True)
            wait_for_log("Serving H2OPlus", 4)
            # A truncation in place would fault a mapping of the bundle's own files.
            for path in directory.glob("weights*"):
                path.write_bytes(b"")
            manifest = json.loads((directory / "bundle.json").read_text())
            (directory / "bundle.json").write_text(json.dumps(manifest | {"stamp": "-altered"}))
            wait_for_log("Keeping version", 2)
            wait_until(lambda: client.get("/health").json()["is_stale"])
        finally:
            should_stop.set()
    old_version, new_version = expected
    versions = [response.json()["version"] for response in final_responses]
    assert versions == [new_version, old_version, old_version]
    for response in {response.text: response for response in load.result() + final_responses}.values():
        assert_same_list(response, expected[response.json()["version"]])
