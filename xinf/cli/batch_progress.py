"""A batch job's progress: a live bar on a terminal, and a line now and then in a log."""

import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from xinf.cli import terminal

_LOG_SECONDS = 10
_RATE_SECONDS = 60  # over which the rate is taken


class Display:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("Reading the input", total=None)
        self._samples: deque[tuple[float, int]] = deque()  # the time, and the rows run by then
        self._next_line = 0.0
        self._next_excuse = 0.0
        self.kept = ""  # how much would outlive a stop, in words

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, progress: dict[str, Any]) -> None:
        now, total = time.monotonic(), progress["total"]
        done = progress["succeeded"] + progress["failed"]
        if progress["succeeded"]:
            self.kept = f"{progress['succeeded']} of {total} rows are done"
        parts = [f"{done}/{total} rows"]
        if progress["failed"]:
            parts.append(f"{progress['failed']} failed")
        if rate := self._rate(now, done - progress["reused"]):
            left = timedelta(seconds=round((total - done) / rate))
            parts += [f"{rate:.{1 if rate >= 1 else 2}f} rows/s", f"{left} left"]
        line = ", ".join(parts)
        self._bar.update(self._task, completed=done, total=total, description=line)
        if self._bar.disable and now >= self._next_line:
            terminal.note(line)
            self._next_line = now + _LOG_SECONDS
        if progress["waiting"] and now >= self._next_excuse:
            terminal.note(f"Waiting: {progress['waiting']}")
            self._next_excuse = now + 6 * _LOG_SECONDS

    def _rate(self, now: float, num_run: int) -> float:
        """Rows that were reused took no time, and do not count."""
        samples = self._samples
        if not samples or now - samples[-1][0] >= 1:
            samples.append((now, num_run))
        while len(samples) > 2 and now - samples[1][0] > _RATE_SECONDS:
            samples.popleft()
        since, before = samples[0]
        return (num_run - before) / (now - since) if now > since else 0.0
