"""Calls over real sockets. Each test has a process of its own, since a pool is global state."""

import asyncio
import secrets
import socket
import subprocess
import sys

import pytest

from xinf.errors import InvalidRequestError, UnavailableError

# isort: split
# The server imports its errors first too, and xoscar changes how the known ones are pickled.
import xoscar as xo

from xinf.cluster.transport import NO_ANSWER, Shell, connect, create_pool, port_of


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

    async def refuse(self):
        import httpx2  # after xoscar, as in a model's process

        try:
            httpx2.Response(400, request=httpx2.Request("GET", "http://engine")).raise_for_status()
        except httpx2.HTTPStatusError as error:
            raise InvalidRequestError("Too long.", param="messages", code="long") from error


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


async def an_error_arrives_even_if_its_cause_cannot_be_unpickled(address):
    with pytest.raises(InvalidRequestError) as raised:
        await connect(Peer, address, "peer").refuse()
    error = raised.value
    assert (error.message, error.param, error.code) == ("Too long.", "messages", "long")


@pytest.mark.parametrize(
    "scenario",
    [
        an_error_arrives_even_if_its_cause_cannot_be_unpickled,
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
