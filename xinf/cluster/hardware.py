"""Measures this host's memory, and what each replica takes of it, without importing torch."""

import logging
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from xinf.cluster.state import Device

logger = logging.getLogger(__name__)

# The files of a cgroup that hold its limit and its use, and the entry of memory.stat that counts
# page cache, which is part of the use but is given up on demand.
_V1_NAMES = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_V2_NAMES = "memory.max", "memory.current", "inactive_file"


class Hardware:
    def __init__(self, root: Path = Path("/")) -> None:
        self._cgroups = list(_memory_cgroups(root))
        self._gpus = _visible_gpus()

    def devices(self) -> tuple[Device, ...]:
        """The CPU, then each GPU that answers."""
        memory = psutil.virtual_memory()
        total, free = memory.total, memory.available
        for folder, names in self._cgroups:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit, used = _limit_and_use(folder, *names)
                total, free = min(total, limit), min(free, max(limit - used, 0))
        devices = [Device("cpu", 0, platform.machine(), total, free)]
        for index, handle in self._gpus.items():
            with suppress(pynvml.NVMLError):
                gpu, name = pynvml.nvmlDeviceGetMemoryInfo(handle), pynvml.nvmlDeviceGetName(handle)
                devices.append(Device("cuda", index, name, gpu.total, gpu.free))
        if sys.platform == "darwin" and platform.machine() == "arm64":
            devices.append(Device("mps", 0, "Apple GPU", total, free))
        return tuple(devices)

    def kind_of(self, gpus: Sequence[int]) -> str:
        return "cpu" if not gpus else "cuda" if self._gpus else "mps"

    def visible_devices(self, gpus: Sequence[int]) -> str:
        """`CUDA_VISIBLE_DEVICES` for a replica. By UUID, since CUDA numbers GPUs its own way."""
        if self.kind_of(gpus) != "cuda":
            return ""
        return ",".join(pynvml.nvmlDeviceGetUUID(self._gpus[index]) for index in gpus)

    def used_bytes(self, pid: int, gpus: Sequence[int]) -> int:
        """What the process holds on its devices, with the child server that it may have."""
        with suppress(psutil.Error, pynvml.NVMLError):
            if self.kind_of(gpus) != "cuda":
                return _resident_bytes(psutil.Process(pid))
            return sum(
                process.usedGpuMemory or 0
                for index in gpus
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpus[index])
                if _group_of(process.pid) == pid
            )
        return 0


def _resident_bytes(process: psutil.Process) -> int:
    total: int = process.memory_info().rss
    for child in process.children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            total += child.memory_info().rss
    return total


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:  # it has ended, or NVML sees it from outside this container
        return None


def _visible_gpus() -> dict[int, Any]:
    """NVML's handles by index. NVML ignores `CUDA_VISIBLE_DEVICES`, so it is applied here."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = dict(enumerate(handles))
        uuids = {index: pynvml.nvmlDeviceGetUUID(handle) for index, handle in gpus.items()}
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            logger.warning("Using no GPU, because NVML failed: %s", error)
        return {}
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = {}
    for name in filter(None, map(str.strip, allowed.split(","))):
        named = [i for i, uuid in uuids.items() if name == str(i) or uuid.startswith(name)]
        if len(named) != 1:  # CUDA stops reading there too
            logger.warning("Ignoring CUDA_VISIBLE_DEVICES from %r on: it is no whole GPU.", name)
            break
        visible[named[0]] = gpus[named[0]]
    return visible


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's cgroup and those above it. A container sees its own as the topmost."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers == "":
            mount, names = root / "sys/fs/cgroup", _V2_NAMES
        elif "memory" in controllers.split(","):
            mount, names = root / "sys/fs/cgroup/memory", _V1_NAMES
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if (mount / level / names[0]).exists():
                yield mount / level, names


def _limit_and_use(folder: Path, limit_file: str, use_file: str, cache: str) -> tuple[int, int]:
    limit = int((folder / limit_file).read_text())
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(stats.get(name, 0)) for name in (cache, cache.replace("inactive", "active")))
    return limit, int((folder / use_file).read_text()) - cached
