"""Defaults, and the environment variables that change them. Cheap to import."""

import os
from pathlib import Path

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9997


def home() -> Path:
    """The folder for everything that the server keeps between runs."""
    return Path(os.environ.get("XINF_HOME") or "~/.xinf").expanduser().absolute()


def cache_dir() -> Path:
    """Compiled kernels and the verdicts of warm-up checks. Safe to delete."""
    return home() / "cache"


def endpoint() -> str:
    """Where clients look for the server."""
    return os.environ.get("XINF_ENDPOINT") or f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


def api_key() -> str | None:
    """The key that clients send."""
    return os.environ.get("XINF_API_KEY") or None


def cluster_key() -> str | None:
    """The key that signs actor traffic, when the operator chooses it."""
    return os.environ.get("XINF_CLUSTER_KEY") or None
