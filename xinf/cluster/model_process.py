"""The main module of a model's process: an actor pool with one `Replica` in it.

It prints its port on stdout, and everything else on stderr. It ends when its stdin closes.
"""

import faulthandler
import os
import signal
import sys
import threading
from contextlib import suppress

import uvloop
import xoscar as xo

from xinf.cluster.logs import configure_logging
from xinf.cluster.replica import Replica
from xinf.cluster.transport import Shell, create_pool, port_of


class ModelActor(Shell):
    def __init__(self, replica: Replica) -> None:
        self.inner = replica


class ProcessActor(Shell):
    """Takes the orders that come before the process knows which replica it is."""

    def __init__(self, replica: Replica) -> None:
        self.inner = self
        self._replica = replica

    async def preload(self, modules: tuple[str, ...]) -> None:
        self._replica.preload(modules)

    async def become(self, replica_id: str) -> None:
        """Safe to repeat."""
        with suppress(xo.ActorAlreadyExist):
            await xo.create_actor(ModelActor, self._replica, address=self.address, uid=replica_id)


async def _serve(host: str) -> None:
    pool = await create_pool(host, os.environ["XOSCAR_AUTH_KEY"])
    await xo.create_actor(ProcessActor, Replica(), address=pool.external_address, uid="process")
    print(port_of(pool), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    await pool.join()


def _end_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    configure_logging()
    faulthandler.enable()  # a crash in native code leaves a traceback in the log
    threading.Thread(target=_end_when_stdin_closes, daemon=True).start()
    uvloop.run(_serve(sys.argv[1]))
