"""Defaults, and the environment variables that change them. Cheap to import."""

import os
from pathlib import Path

from xinf.errors import XinfError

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


def allows_remote_code() -> bool:
    """Whether a launch may set `trust_remote_code`."""
    return os.environ.get("XINF_ALLOW_REMOTE_CODE", "").lower() in ("1", "true")


def drain_seconds() -> float:
    """How long running requests may take after SIGTERM. Under the 30 s that Kubernetes waits."""
    return _seconds("XINF_DRAIN_SECONDS", 20)


def stuck_seconds() -> float:
    """How long one step of a model may take before it counts as stuck."""
    return _seconds("XINF_STUCK_SECONDS", 120)


def _seconds(variable: str, default: float) -> float:
    value = os.environ.get(variable) or str(default)
    if not value.replace(".", "", 1).isdecimal():
        raise XinfError(f"{variable} should be a number of seconds, not {value!r}.")
    return float(value)
