"""The server's application in the test's process, which spares the seconds that starting one takes."""

from pathlib import Path

import pandas as pd
from fastapi.testclient import TestClient

from recbole_h2o.serving.http.app import create_app
from recbole_h2o.serving.http.config import ServerConfig
from recbole_h2o.serving.http.live_bundle import LiveBundle


def create_client(bundle, model=None, logs_ids=False):
    """Return a client and the LiveBundle that it queries. No thread watches `bundle`."""
    config = ServerConfig(
        bundle=bundle,
        model=model,
        api_key=None,
        logs_ids=logs_ids,
        poll_seconds=1,
        shared_directory=Path.cwd(),
    )
    live_bundle = LiveBundle(config)
    return TestClient(create_app(live_bundle, config), "http://localhost"), live_bundle


def assert_same_list(response, expected):
    assert response.status_code == 200, response.text
    assert len(expected)
    actual, expected = pd.DataFrame(response.json()["items"]), expected.iloc[:, 1:]
    if "via" in actual:
        actual["via"] = actual["via"].astype(expected["via"].dtype)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-5)
