"""Calls between processes, over xoscar. Callers see typed objects and xinf's own errors."""

import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import xoscar as xo
from xoscar.serialization.torch import TorchTensorSerializer

from xinf.errors import UnavailableError, XinfError

logger = logging.getLogger(__name__)

CALL_SECONDS = 30.0  # a peer that is silent for this long is frozen

T = TypeVar("T")

# Left registered, this makes xoscar import torch into every process that has a pool.
with suppress(KeyError):
    TorchTensorSerializer.unregister("torch.Tensor")


async def create_pool(host: str, key: str) -> Any:
    """This process's actor pool, on a free port. It and its sub-pools refuse unsigned frames."""
    os.environ["XOSCAR_AUTH_KEY"] = key
    return await xo.create_actor_pool(
        f"{host}:0",
        n_process=0,
        auto_recover=False,  # it has no back-off; the reconcile loop restarts replicas
        enable_internal_addresses=[False],  # no Unix sockets, which outlive a kill -9
    )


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
    return cast(T, _Proxy(ref, f"The {interface.__name__.lower()} at {address}", timeout))


class _Proxy:
    def __init__(self, ref: Any, title: str, timeout: float | None) -> None:
        self._ref = ref
        self._title = title
        self._timeout = timeout

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            # Not asyncio.wait_for, which waits for a frozen peer to confirm the cancellation.
            result = await xo.wait_for(self._send(method, args), self._timeout)
        except TimeoutError:
            silence = f"{self._title} did not answer within {self._timeout:g} seconds."
            raise UnavailableError(silence) from None
        if isinstance(result, _Raised):
            raise result.error
        return result

    async def _send(self, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return await self._ref.call(method, *args)
        except (xo.ServerClosed, xo.ActorNotExist, OSError):
            return _Raised(UnavailableError(f"{self._title} was stopped or has crashed."))
        except Exception as error:
            logger.exception("%s failed in %s", self._title, method)
            return _Raised(XinfError(f"{self._title} failed: {error}"))
