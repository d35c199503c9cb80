"""Calls between processes, over xoscar. Callers see typed objects and xinf's own errors."""

import asyncio
import copyreg
import logging
import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import xoscar as xo
from xoscar.backends import pool as pools
from xoscar.backends.indigen.pool import MainActorPool
from xoscar.backends.router import Router
from xoscar.serialization.torch import TorchTensorSerializer

from xinf import settings
from xinf.cluster.tls import require_tls
from xinf.errors import UnavailableError, XinfError

logger = logging.getLogger(__name__)

SUPERVISOR, WORKER = "supervisor", "worker"  # the names of their actors
CALL_SECONDS = 30.0  # a peer that is silent for this long is frozen
NO_ANSWER = "no_answer"  # the code of the error for a frozen peer

T = TypeVar("T")

# Left registered, this makes xoscar import torch into every process that has a pool.
with suppress(KeyError):
    TorchTensorSerializer.unregister("torch.Tensor")

# xoscar would send an error's causes along with it, and one that cannot be unpickled would hide it.
for _kind in [kind for kind in copyreg.dispatch_table if issubclass(kind, XinfError)]:
    del copyreg.dispatch_table[_kind]


async def create_pool(host: str, key: str) -> Any:
    """This process's actor pool, on a free port. It refuses unsigned frames."""
    os.environ["XOSCAR_AUTH_KEY"] = key
    if files := settings.cluster_tls():
        require_tls(*files)
    Router.set_instance(_Router([], None))
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_ignore_abandoned_calls)
    try:
        found = await loop.getaddrinfo(host, 0)
        _, (address, *_) = min((entry[0], entry[4]) for entry in found)  # IPv4, if it has one
        return await pools.create_actor_pool(
            f"{address}:0",
            pool_cls=_Pool,
            n_process=0,
            auto_recover=False,
            enable_internal_addresses=[False],  # no Unix sockets, which outlive a kill -9
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise XinfError(
            f"Cannot listen on {host}: {reason}. Give --host an address of this machine."
        ) from error


def port_of(pool: Any) -> int:
    return int(pool.external_address.rpartition(":")[2])


def _ignore_abandoned_calls(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """xoscar keeps the future of a call that was given up, and fails it when the peer dies."""
    is_unread = context["message"] == "Future exception was never retrieved"
    if not (is_unread and isinstance(context["exception"], xo.ServerClosed | OSError)):
        loop.default_exception_handler(context)


@pools._register_message_handler
class _Pool(MainActorPool):  # type: ignore[misc]
    async def cancel(self, message: Any) -> Any:
        """xoscar takes any address but the one it bound for a sub-pool's, and forwards to it.

        Bound to 0.0.0.0, it would forward to itself for ever.
        """
        return await pools.ActorPoolBase.cancel(self, message)


class _Router(Router):  # type: ignore[misc]
    """xoscar connects under one lock per router, so one silent host would hold up every call."""

    async def get_client(self, external_address: str, **options: Any) -> Any:
        if self.get_internal_address(external_address):
            return await super().get_client(external_address, **options)
        return await _router_for(external_address).get_client(external_address, **options)


@lru_cache(maxsize=16384)
def _router_for(address: str) -> Any:
    return Router([], None)


@dataclass(frozen=True, slots=True)
class _Raised:
    """An error as a return value. xoscar would change a raised one's class and message."""

    error: XinfError


class Shell(xo.StatelessActor):  # type: ignore[misc]
    """An actor that passes calls on to a plain object. Stateless, so that calls interleave."""

    inner: Any

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self.inner, method)(*args)
        except XinfError as error:
            return _Raised(error)


def connect(interface: type[T], address: str, uid: str, timeout: float | None = CALL_SECONDS) -> T:
    """A stand-in for the object inside a `Shell`. Its methods take positional arguments only.

    A call raises `UnavailableError` if the peer is dead, or silent for `timeout` seconds.
    """
    ref = xo.create_actor_ref(address, uid.encode())
    return cast(
        T, _Proxy(ref, f"The {interface.__name__.strip('_').lower()} at {address}", timeout)
    )


class _Proxy:
    def __init__(self, ref: Any, title: str, timeout: float | None) -> None:
        self._ref = ref
        self._title = title
        self._timeout = timeout

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)

    async def _call(self, method: str, *args: Any) -> Any:
        # Not asyncio.wait_for, which waits for a frozen peer to confirm the cancellation.
        call = asyncio.create_task(self._send(method, args))
        # In two halves, so that a pause of this process is not taken for the peer's silence.
        half = None if self._timeout is None else self._timeout / 2
        try:
            await asyncio.wait([call], timeout=half)
            if not call.done():
                await asyncio.wait([call], timeout=half)
        finally:
            # A cancelled call waits for the peer to confirm, until it is cancelled again. When the
            # loop shuts down it cancels every task, and this must come apart from that.
            asyncio.get_running_loop().call_soon(call.cancel)
        if not call.done():
            silence = f"{self._title} did not answer within {self._timeout:g} seconds."
            raise UnavailableError(silence, code=NO_ANSWER)
        result = call.result()
        if isinstance(result, _Raised):
            raise result.error
        return result

    async def _send(self, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return await self._ref.call(method, *args)
        except ssl.SSLError as error:
            return _Raised(UnavailableError(f"{self._title} failed the TLS handshake: {error}"))
        except (xo.ServerClosed, xo.ActorNotExist, OSError):
            return _Raised(UnavailableError(f"{self._title} was stopped or has crashed."))
        except Exception as error:
            logger.exception("%s failed in %s", self._title, method)
            return _Raised(XinfError(f"{self._title} failed: {error}"))
