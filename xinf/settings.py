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


def logs_dir() -> Path:
    """What the model processes of this host have printed."""
    return home() / "logs"


def engines_dir() -> Path:
    """The environments that `xinf engines install` has built."""
    return home() / "engines"


def engine_python(engine: str) -> str | None:
    """The operator's own interpreter for "vllm" or "sglang", as a path or a command."""
    return os.environ.get(engine_python_variable(engine)) or None


def engine_python_variable(engine: str) -> str:
    return f"XINF_{engine.upper()}_PYTHON"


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


def fetches_images() -> bool:
    """Whether a chat's image may be an http or https URL, which the model's process fetches."""
    return os.environ.get("XINF_FETCH_IMAGES", "").lower() in ("1", "true")


def drain_seconds() -> float:
    """How long running requests may take after SIGTERM. Under the 30 s that Kubernetes waits."""
    return _seconds("XINF_DRAIN_SECONDS", 20)


def stuck_seconds() -> float:
    """How long a step may take, or a load or a download make no progress, before it is stuck."""
    return _seconds("XINF_STUCK_SECONDS", 120)


def freeze_seconds() -> float:
    """How long a model's process may be silent before it counts as frozen."""
    return _seconds("XINF_FREEZE_SECONDS", 20)


def worker_timeout_seconds() -> float:
    """How long a worker may be silent before its replicas move."""
    return _seconds("XINF_WORKER_TIMEOUT_SECONDS", 15)


def request_wait_seconds() -> float:
    """How long a request waits for its model to wake or to recover."""
    return _seconds("XINF_REQUEST_WAIT_SECONDS", 60)


def min_residence_seconds() -> float:
    """How long a model that has just loaded is safe from eviction."""
    return _seconds("XINF_MIN_RESIDENCE_SECONDS", 10)


def eviction_drain_seconds() -> float:
    """How long the requests of an evicted or surplus replica may take to finish."""
    return _seconds("XINF_EVICTION_DRAIN_SECONDS", 600)


def max_contexts() -> int:
    """How many KV contexts one key may have at a time."""
    return _count("XINF_MAX_CONTEXTS", 256)


def files_quota_bytes() -> int:
    """How much one key's uploads and batch results may take on disk."""
    return _count("XINF_FILES_QUOTA_MIB", 10240) * 2**20


def cluster_tls() -> tuple[str, str, str] | None:
    """The files of this host's certificate, its private key and the cluster's authority."""
    names = [f"XINF_CLUSTER_TLS_{part}" for part in ("CERT", "KEY", "CA")]
    certificate, key, authority = (os.environ.get(name, "") for name in names)
    missing = [name for name in names if not os.environ.get(name)]
    if missing and missing != names:
        raise XinfError(f"TLS between hosts needs three files. Set {' and '.join(missing)} too.")
    return None if missing else (certificate, key, authority)


def spare_process() -> str:
    """When a worker keeps a process with its imports done: auto, always or never."""
    policy = os.environ.get("XINF_SPARE_PROCESS") or "auto"
    if policy not in ("auto", "always", "never"):
        raise XinfError(f"XINF_SPARE_PROCESS should be auto, always or never, not {policy!r}.")
    return policy


def download_hub() -> str:
    """The hub to prefer for a launch that names none."""
    hub = os.environ.get("XINF_DOWNLOAD_HUB") or "huggingface"
    if hub not in ("huggingface", "modelscope", "openmind_hub"):
        raise XinfError(
            f"XINF_DOWNLOAD_HUB should be huggingface, modelscope or openmind_hub, not {hub!r}."
        )
    return hub


def _count(variable: str, default: int) -> int:
    if not (value := os.environ.get(variable) or str(default)).isdecimal():
        raise XinfError(f"{variable} should be a whole number, not {value!r}.")
    return int(value)


def _seconds(variable: str, default: float) -> float:
    value = os.environ.get(variable) or str(default)
    if not value.replace(".", "", 1).isdecimal():
        raise XinfError(f"{variable} should be a number of seconds, not {value!r}.")
    return float(value)
