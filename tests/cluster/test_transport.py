"""Calls over real sockets. Each test has a process of its own, since a pool is global state."""

import asyncio
import secrets
import socket
import subprocess
import sys

import pytest
import xoscar as xo

from xinf.cluster.transport import NO_ANSWER, Shell, connect, create_pool, port_of
from xinf.errors import UnavailableError


class Peer(Shell):
    def __init__(self):
        self.inner = self
        self._was_cancelled = asyncio.Event()

    async def hang(self):
        try:
            await asyncio.Future()
        finally:
            self._was_cancelled.set()

    async def wait_for_cancel(self):
        await self._was_cancelled.wait()

    async def greet(self):
        return "hello"


async def a_call_that_times_out_is_cancelled_at_a_peer_on_every_address(address):
    with pytest.raises(UnavailableError) as raised:
        await connect(Peer, address, "peer", timeout=1).hang()
    assert raised.value.code == NO_ANSWER
    await connect(Peer, address, "peer").wait_for_cancel()


async def a_host_that_does_not_accept_holds_up_no_other_call(address):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as silent,
        socket.create_connection(silent.getsockname()),  # which fills its queue
    ):
        stuck = connect(Peer, f"127.0.0.1:{silent.getsockname()[1]}", "peer")
        waiting = asyncio.create_task(stuck.greet())
        await asyncio.sleep(0.1)
        assert await connect(Peer, address, "peer").greet() == "hello"
        assert not waiting.done()


@pytest.mark.parametrize(
    "scenario",
    [
        a_call_that_times_out_is_cancelled_at_a_peer_on_every_address,
        a_host_that_does_not_accept_holds_up_no_other_call,
    ],
)
def test_that(scenario):
    subprocess.run([sys.executable, __file__, scenario.__name__], check=True, timeout=120)


async def play(scenario):
    pool = await create_pool("0.0.0.0", secrets.token_hex())
    await xo.create_actor(Peer, address=pool.external_address, uid="peer")
    await scenario(f"127.0.0.1:{port_of(pool)}")


if __name__ == "__main__":
    asyncio.run(play(globals()[sys.argv[1]]))
