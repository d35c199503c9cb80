"""Tells a slow load from a hung one. Both answer their polls, but only one does any work."""

import time
from contextlib import suppress

import psutil

# Well above what answering the polls costs.
_CPU_SHARE = 0.02
_IO_BYTES = 2**20


class Effort:
    """The CPU time and the I/O of a process, with all that it has started."""

    def __init__(self, pid: int, patience_seconds: float) -> None:
        self._pid = pid
        self._patience = patience_seconds
        self._last_work = time.monotonic()
        self._spent = self._measure()

    def has_stalled(self) -> bool:
        """Whether it has done next to nothing for the length of our patience. Ask often."""
        (cpu_before, io_before), (cpu, io) = self._spent, self._measure()
        # The sums fall when a child leaves, which is a sign of life too.
        if abs(cpu - cpu_before) > _CPU_SHARE * self._patience or abs(io - io_before) > _IO_BYTES:
            self._last_work, self._spent = time.monotonic(), (cpu, io)
        return time.monotonic() - self._last_work > self._patience

    def _measure(self) -> tuple[float, int]:
        cpu_seconds, io_bytes = 0.0, 0
        for process in self._family():
            with suppress(psutil.Error):
                times = process.cpu_times()
                cpu_seconds += times.user + times.system
                cpu_seconds += times.children_user + times.children_system
                if psutil.LINUX:  # `read_bytes` is what counts the pages of a mapped file
                    io = process.io_counters()
                    io_bytes += io.read_bytes + io.read_chars + io.write_chars
        return cpu_seconds, io_bytes

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            return [process, *process.children(recursive=True)]
        return []
