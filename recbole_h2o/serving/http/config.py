"""What the parent process tells each worker, and the rules for the address and the API key."""

import ipaddress
import re
from pathlib import Path

from pydantic import BaseModel

from recbole_h2o.errors import UserError

API_KEY_VARIABLE = "RECBOLE_H2O_API_KEY"
CONFIG_VARIABLE = "_RECBOLE_H2O_SERVER_CONFIG"
_MIN_API_KEY_LENGTH = 16


class ServerConfig(BaseModel):
    bundle: Path
    model: str | None
    api_key: str | None
    logs_ids: bool
    poll_seconds: float
    shared_directory: Path  # temporary, and private to the server's processes

    @property
    def startup_error_path(self) -> Path:
        return self.shared_directory / "startup-error.txt"


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address. No other name is resolved or trusted."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def validate_access(host: str, api_key: str | None) -> None:
    if api_key is None and not is_loopback(host):
        raise UserError(
            f"A bundle holds users' histories, so --host {host!r} needs an API key. "
            f"Set {API_KEY_VARIABLE}, or give --api-key-file."
        )
    if api_key is not None and not re.fullmatch(rf"[!-~]{{{_MIN_API_KEY_LENGTH},}}", api_key):
        raise UserError(
            f"The API key must be {_MIN_API_KEY_LENGTH} or more printable ASCII characters, with no space."
        )
