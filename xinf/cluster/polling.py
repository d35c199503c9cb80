"""Asks many peers one question, and does not wait long for those that are frozen."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from xinf.errors import XinfError

K = TypeVar("K")
T = TypeVar("T")


async def answers(calls: Mapping[K, Coroutine[Any, Any, T]], seconds: float) -> dict[K, T]:
    """The results that arrive in time. A peer that is silent or gives an error is left out."""
    results: dict[K, T] = {}

    async def ask(key: K) -> None:
        with suppress(XinfError):
            results[key] = await calls[key]

    tasks = [asyncio.create_task(ask(key)) for key in calls]
    try:
        if tasks:
            await asyncio.wait(tasks, timeout=seconds)
    finally:
        for task in tasks:
            task.cancel()  # not awaited: a frozen peer never confirms it
    return dict(results)
