"""A model process's place in a replica of stages: its link to the next, and the loss of that."""

import asyncio
from typing import Protocol

from xinf import settings
from xinf.cluster.transport import connect
from xinf.engine.pipeline import Hop
from xinf.engine.step import StepResult
from xinf.errors import LaunchError, UnavailableError
from xinf.model.blocks import Shard

NEXT_STAGE_LOST = "next_stage_lost"  # the code of an error that is the next stage's fault

_HEAD_START_SECONDS = 1.0  # for the lost stage's own worker, which can tell why


class _Stage(Protocol):
    async def ping(self) -> None: ...

    async def run_stage(self, hop: Hop) -> StepResult: ...


class NextStage:
    def __init__(self, address: str, replica_id: str, own: Shard) -> None:
        # The later a stage is, the sooner it is given up, so the right one is blamed.
        patience = settings.stuck_seconds() * (own.count - own.index)
        self._stage = connect(_Stage, address, replica_id, patience)  # type: ignore[type-abstract]
        self._loss: asyncio.Future[LaunchError] = asyncio.get_running_loop().create_future()

    async def check(self) -> None:
        try:
            await self._stage.ping()
        except UnavailableError as error:
            raise await lost(error) from None

    async def send(self, hop: Hop) -> StepResult:
        """If the stage is lost this never returns, and `watch` has the replica replaced.

        So the requests end as after any crash, and those that have no text yet are moved.
        """
        try:
            return await self._stage.run_stage(hop)
        except UnavailableError as error:
            loss = await lost(error)
        if not self._loss.done():
            self._loss.set_result(loss)
        return await asyncio.Future()

    async def watch(self, seconds: float) -> None:
        await asyncio.wait([self._loss], timeout=seconds)
        if self._loss.done():
            raise self._loss.result()


async def lost(cause: UnavailableError) -> LaunchError:
    await asyncio.sleep(_HEAD_START_SECONDS)
    return LaunchError(f"The stage before it cannot reach it. {cause}", code=NEXT_STAGE_LOST)
