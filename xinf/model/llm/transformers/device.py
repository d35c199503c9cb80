"""Picks the device, and says what it has to offer."""

import os
import platform
from pathlib import Path

import psutil
import torch

from xinf.errors import LaunchError

_CGROUP = Path("/sys/fs/cgroup")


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


def kv_budget(device: torch.device) -> int:
    """Bytes that KV may take by default, once the weights are loaded."""
    if device.type == "cuda":
        return int(0.8 * torch.cuda.mem_get_info(device)[0])
    limit = _cgroup_numbers("memory.max")
    available: int = psutil.virtual_memory().available
    return min([available, *(n - psutil.Process().memory_info().rss for n in limit)]) // 2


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
