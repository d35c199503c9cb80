"""Starts and kills model processes, and keeps a spare one.

Each leads a process group and has an actor pool of its own. As xoscar sub-pools they would share
one configuration, and a frozen one would block the starting and stopping of all the others.
"""

import asyncio
import fcntl
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Self, TypeVar

import psutil

from xinf.cluster.logs import LaunchLog, last_lines
from xinf.cluster.model_process import ProcessActor
from xinf.cluster.replica import Replica
from xinf.cluster.transport import NO_ANSWER, connect
from xinf.errors import LOG_TAIL, LaunchError, UnavailableError

T = TypeVar("T")

_EXIT_SECONDS = 2
_RECENT_BYTES = 2**14
_LINES_IN_AN_ERROR = 12
_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",  # the cores belong to the engine
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class ModelProcess:
    """A child process, with all that it starts in turn."""

    def __init__(self, child: asyncio.subprocess.Process, host: str) -> None:
        self.pid = child.pid
        self._child = child
        self._host = host
        self._log: LaunchLog | None = None
        self._recent = b""
        self._killing: asyncio.Task[None] | None = None
        self._resources = ExitStack()
        self._resources.enter_context(_dying_with_this_process(child.pid))
        self._copying = asyncio.create_task(self._copy_output())
        self._listening = asyncio.create_task(self._read_address())

    @classmethod
    async def start(cls, listen_host: str, host: str, envs: Mapping[str, str] = {}) -> Self:
        child = await asyncio.create_subprocess_exec(
            # -P: a random.py in the server's folder is not the standard library's.
            *(sys.executable, "-P", "-m", "xinf.cluster.model_process", listen_host),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT, **envs},
            start_new_session=True,
        )
        return cls(child, host)

    @property
    def is_alive(self) -> bool:
        return self._child.returncode is None

    def log_to(self, log: LaunchLog) -> None:
        self._log = log
        log.append(self._recent)

    async def while_at_work(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeats a call that gets no answer, for as long as the process uses the CPU.

        An import or a load can hold the GIL for long, and is not frozen.
        """
        while True:
            before = self._cpu_seconds()
            try:
                return await call()
            except UnavailableError as error:
                if error.code != NO_ANSWER or self._cpu_seconds() == before:
                    raise

    async def address(self, timeout: float) -> str:
        """Waits until it listens."""

        async def listening() -> str:
            if not (await asyncio.wait([self._listening], timeout=timeout))[0]:
                raise UnavailableError("The model's process is silent.", code=NO_ANSWER)
            if (address := self._listening.result()) is None:
                raise UnavailableError("The model's process did not start.")
            return address

        return await self.while_at_work(listening)

    async def cause_of_death(self, silent_seconds: float) -> str:
        """Call this once it has stopped answering."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._exited()
        exit_code = self._child.returncode
        await self.kill()  # which also collects the last of its output
        match exit_code:
            case None:
                cause = f"froze: it did not answer for {silent_seconds:g} seconds"
            case -9:
                cause = "was killed (signal 9), perhaps for lack of memory"
            case code if code < 0:
                cause = f"crashed with signal {-code} ({signal.strsignal(-code)})"
            case code:
                cause = f"died with exit code {code}"
        return self.explain(f"The model's process {cause}.")

    def explain(self, cause: str) -> str:
        """`cause`, and then the end of its log."""
        ending = last_lines(self._recent, _LINES_IN_AN_ERROR).strip()[-2000:]
        return cause + LOG_TAIL + ending if ending else cause

    async def kill(self) -> None:
        """Returns when it is gone. A cancellation takes effect only then."""
        self._killing = self._killing or asyncio.create_task(self._kill())
        try:
            await asyncio.shield(self._killing)
        finally:
            await asyncio.wait([self._killing])

    async def _kill(self) -> None:
        """A replica has nothing to save, and a frozen one would not hear a polite request."""
        with suppress(psutil.Error):
            # Those that have left the group can be found only while their parent lives.
            for stray in psutil.Process(self.pid).children(recursive=True) if self.is_alive else ():
                with suppress(psutil.Error):
                    stray.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._resources.close()
        await self._exited()
        await asyncio.wait([self._copying], timeout=_EXIT_SECONDS)
        self._copying.cancel()
        assert self._child.stdin is not None
        self._child.stdin.close()

    async def _exited(self) -> None:
        while self.is_alive:  # `wait` may also wait for its pipes, which its children hold
            await asyncio.sleep(0.01)

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = psutil.Process(self.pid).cpu_times()
            return times.user + times.system
        return 0.0

    async def _read_address(self) -> str | None:
        assert self._child.stdout is not None
        async for line in self._child.stdout:
            if line.strip().isdigit():
                return f"{self._host}:{int(line)}"
        return None

    async def _copy_output(self) -> None:
        assert self._child.stderr is not None
        while output := await self._child.stderr.read(2**16):
            self._recent = (self._recent + output)[-_RECENT_BYTES:]
            if self._log is not None:
                self._log.append(output)


@contextmanager
def _dying_with_this_process(group: int) -> Iterator[None]:
    """Has Linux kill a whole process group when this process ends, even if the group is frozen.

    Closing one end of a pipe signals the owner of the other end. We hold both, the group owns
    both, and the signal is SIGKILL. Elsewhere the child's watch on its stdin has to do.
    """
    ends = os.pipe()
    try:
        if sys.platform == "linux":
            with suppress(ProcessLookupError):
                for end in ends:
                    fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
    finally:
        for end in ends:
            os.close(end)


class ModelProcesses:
    """They listen on `listen_host`, and others reach them at `host`."""

    def __init__(self, listen_host: str, host: str, freeze_seconds: float) -> None:
        self._hosts = listen_host, host
        self._freeze_seconds = freeze_seconds
        self._spare: ModelProcess | None = None
        self._spare_modules: tuple[str, ...] = ()

    @asynccontextmanager
    async def spawn(
        self, log: LaunchLog, modules: tuple[str, ...], envs: Mapping[str, str]
    ) -> AsyncIterator[ModelProcess]:
        """Yields a process, and then kills it. Its silence becomes a `LaunchError` with a cause."""
        # Libraries read their variables as they are imported, which a spare has already done.
        spare = await self._take_spare() if modules == self._spare_modules and not envs else None
        process = spare or await ModelProcess.start(*self._hosts, envs)
        try:
            process.log_to(log)
            yield process
        except UnavailableError as error:
            raise LaunchError(await process.cause_of_death(self._freeze_seconds)) from error
        finally:
            await process.kill()

    async def connect(self, process: ModelProcess, replica_id: str) -> tuple[str, Replica]:
        address = await process.address(self._freeze_seconds)
        actor = connect(ProcessActor, address, "process", self._freeze_seconds)
        await process.while_at_work(lambda: actor.become(replica_id))
        return address, connect(Replica, address, replica_id, self._freeze_seconds)

    async def refill_spare(self, modules: tuple[str, ...]) -> None:
        if self._spare is not None and self._spare.is_alive and modules == self._spare_modules:
            return
        await self.drop_spare()
        self._spare_modules = modules
        spare = self._spare = await ModelProcess.start(*self._hosts)
        with suppress(UnavailableError):  # whoever takes it finds out why
            address = await spare.address(self._freeze_seconds)
            await connect(ProcessActor, address, "process").preload(modules)

    async def drop_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            await spare.kill()

    async def _take_spare(self) -> ModelProcess | None:
        if self._spare is not None and not self._spare.is_alive:
            await self.drop_spare()
        spare, self._spare = self._spare, None
        return spare
