"""One xoscar sub-pool per replica. The kernel kills them if this process dies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil
import xoscar as xo

from xinf.cluster.logs import configure_logging
from xinf.cluster.replica import Replica
from xinf.cluster.transport import Shell, connect
from xinf.errors import LaunchError, UnavailableError

_START_SECONDS = 120
_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # a random.py in the server's folder is not the standard library's
    "TOKENIZERS_PARALLELISM": "false",  # the cores belong to the engine
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class ModelActor(Shell):
    def __init__(self) -> None:
        configure_logging()
        self.inner = Replica()


class ModelProcesses:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._one_start_at_a_time = asyncio.Lock()

    @asynccontextmanager
    async def spawn(self, replica_id: str) -> AsyncIterator[tuple[str, Replica]]:
        starting = asyncio.create_task(self._start())
        try:
            # xoscar loses track of the child if a start is cancelled, so it always runs to its end.
            address = await asyncio.shield(starting)
            process = self._pool.sub_processes[address]
            try:
                creating = xo.create_actor(ModelActor, address=address, uid=replica_id)
                await xo.wait_for(creating, _START_SECONDS)
                yield address, connect(Replica, address, replica_id)
            except (UnavailableError, xo.ServerClosed) as error:
                raise LaunchError(await _cause_of_death(process)) from error
        finally:
            with suppress(LaunchError):
                # A replica has nothing to save, and a frozen one would not hear a polite request.
                await asyncio.shield(self._pool.remove_sub_pool(await starting, force=True))

    async def _start(self) -> str:
        host = self._pool.external_address.rpartition(":")[0]
        config = self._pool._config
        async with self._one_start_at_a_time:
            before = set(config.get_process_indexes())
            appending = self._pool.append_sub_pool(
                # One TCP address for both, so that there is no Unix socket.
                internal_address=f"{host}:0",
                external_address=f"{host}:0",
                env=_ENVIRONMENT,
                modules=[__name__],
            )
            try:
                address: str = await xo.wait_for(appending, _START_SECONDS)
            except OSError as error:  # which includes the timeout
                # The entry that a failed start leaves behind would break later ones.
                for index in set(config.get_process_indexes()) - before:
                    config.remove_pool_config(index)
                self._kill_strays()
                raise LaunchError(
                    f"The model's process did not start ({error!r}). See the server's log."
                ) from error
        return address

    def _kill_strays(self) -> None:
        known = {process.pid for process in self._pool.sub_processes.values()}
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.pid not in known and "start_sub_pool" in child.cmdline():
                    child.kill()


async def _cause_of_death(process: Any) -> str:
    try:
        code = await asyncio.wait_for(process.wait(), 2)
    except TimeoutError:
        return "The model's process stopped answering."
    if code == -9:
        return "The model's process was killed (signal 9), perhaps for lack of memory."
    return f"The model's process died with exit code {code}. See the server's log."
