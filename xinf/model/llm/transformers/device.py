"""Picks the device, and says what it has to offer."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch

from xinf.errors import LaunchError
from xinf.model.memory import Grant

_CGROUP = Path("/sys/fs/cgroup")
_CONTEXT_BYTES = 512 * 2**20  # of the driver and its libraries, which torch does not count
_GRAPH_BYTES = 256 * 2**20
_OMP_PAUSE_SOFT = 1


def choose_device(name: str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    usable = [kind for kind, is_present in present.items() if is_present]
    if name is not None and name.partition(":")[0] not in usable:
        raise LaunchError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name or usable[0])


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def nth(kind: str, index: int) -> torch.device:
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def kv_budget(device: torch.device, grant: Grant | None, rehearse: Callable[[], None]) -> int:
    """Bytes that KV may take, once the weights are loaded. `rehearse` runs the largest step."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        rehearse()
        peak = torch.cuda.max_memory_reserved(device)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return measured_budget(grant, total, free + torch.cuda.memory_reserved(device), peak)
    if grant is not None:
        return grant.kv_bytes
    import psutil  # which a GPU host need not have

    limit = _cgroup_numbers("memory.max")
    available: int = psutil.virtual_memory().available
    return min([available, *(n - psutil.Process().memory_info().rss for n in limit)]) // 2


def measured_budget(grant: Grant | None, total: int, reachable: int, peak: int) -> int:
    """`reachable` is what the process holds plus what is free, and `peak` its most without KV."""
    spare = reachable - peak - _GRAPH_BYTES
    if grant is None:
        return int(0.9 * spare)
    in_share = int(grant.memory_share * total) - _CONTEXT_BYTES - peak - _GRAPH_BYTES
    # Placement only estimated the rest. Unless the device is full, it still gets the KV it planned.
    return min(spare, max(in_share, grant.kv_bytes))


def dismiss_threads() -> None:
    """End the OpenMP threads that have helped this one.

    While it has more threads than cores, even idle ones, GNU OpenMP lets the step's helpers sleep
    between operations instead of spinning, and waking them slows each step.
    """
    with suppress(AttributeError, OSError):  # torch may have been built without OpenMP 5
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def default_threads() -> int:
    """Torch's choice, within what this process may use. More would spin against each other."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        limits.append(max(quota[0] // quota[1], 1))
    return min(limits)


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
