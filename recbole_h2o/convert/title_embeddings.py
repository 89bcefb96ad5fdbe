"""Embeds titles with sentence-transformers, through a cache on disk."""

import hashlib
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from recbole_h2o.errors import UserError

_TITLES_PER_COMMIT = 4096  # An interrupted conversion keeps what it has embedded.
_DECIMALS = 4  # of a unit vector. This halves the .item file, and changes a cosine by under 0.001.
_LOCK_TIMEOUT_SECONDS = 60


def embed_titles(titles: list[str], model_name: str) -> tuple[np.ndarray, int]:
    """Return the unit vectors of the distinct `titles`, and how many of them were not in the cache.

    model_name: a directory, or a name on the Hugging Face Hub.
    """
    model = _load_model(model_name)
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache_home / "recbole-h2o" / "title-embeddings" / f"{_compute_model_digest(model)}.sqlite"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as cache:
            return _embed_with_cache(titles, model, cache)
    except (OSError, sqlite3.Error) as error:
        raise UserError(
            f"The cache of title embeddings {path} cannot be used ({error}). "
            "Delete it, or set XDG_CACHE_HOME to a writable directory."
        ) from None


def _embed_with_cache(titles: list[str], model: Any, cache: sqlite3.Connection) -> tuple[np.ndarray, int]:
    cache.execute("CREATE TABLE IF NOT EXISTS embeddings (title TEXT PRIMARY KEY, vector BLOB)")
    query = "SELECT title, vector FROM embeddings WHERE title = ?"
    vectors = dict(row for title in titles for row in cache.execute(query, (title,)))
    new_titles = [title for title in titles if title not in vectors]
    for start in range(0, len(new_titles), _TITLES_PER_COMMIT):
        batch = new_titles[start : start + _TITLES_PER_COMMIT]
        encoded = model.encode(batch, normalize_embeddings=True, show_progress_bar=False).astype("<f4")
        rows = [(title, vector.tobytes()) for title, vector in zip(batch, encoded, strict=True)]
        with cache:
            cache.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", rows)
        vectors.update(rows)
    matrix = np.stack([np.frombuffer(vectors[title], "<f4") for title in titles])
    return matrix.round(_DECIMALS), len(new_titles)


def _load_model(model_name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise UserError(
            f"--embed-titles needs sentence-transformers ({error}). "
            "Install it with: pip install 'recbole-h2o[embeddings]'"
        ) from None
    try:
        return SentenceTransformer(model_name, trust_remote_code=False)
    except Exception as error:  # The Hub client, transformers and safetensors each have their own types.
        raise UserError(
            f"--embed-titles cannot load {model_name!r}. It takes a model's directory or its name on the "
            f"Hugging Face Hub, and never runs a model's own code. The cause: {error}"
        ) from None


def _compute_model_digest(model: Any) -> str:
    """Hash the modules and weights, because a name or a directory can later hold another model."""
    import torch

    configuration = (model, model.max_seq_length, model.prompts.get(model.default_prompt_name))
    digest = hashlib.sha256(repr(configuration).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
