"""Tells a busy model from a stuck one. A long queue is busy; a step that never ends is stuck."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from xinf.api.drain import Drain
from xinf.cluster.gateway import Gateway
from xinf.cluster.supervisor import ClusterStatus
from xinf.engine.engine import EngineStats
from xinf.protocol.management import ModelState

Condition = Literal["ready", "busy", "degraded", "stuck", "draining"]

# What a model means for the server. Sleeping, waking and launching are no faults.
_SERVER_CONDITION: Mapping[str, Condition] = {
    "busy": "busy",
    "stuck": "stuck",
    "degraded": "degraded",
    "recovering": "degraded",
    "failed": "degraded",
}
_REUSE_SECONDS = 0.5  # anyone may ask, and a survey calls every replica


@dataclass(frozen=True, slots=True)
class Health:
    status: Condition
    workers: int
    models: dict[str, Condition | ModelState]  # by uid


class Readiness:
    def __init__(self, gateway: Gateway, drain: Drain, stuck_seconds: float) -> None:
        self._gateway = gateway
        self._drain = drain
        self._stuck_seconds = stuck_seconds
        self._survey: asyncio.Task[Health] | None = None
        self._surveyed = 0.0

    async def status(self) -> Condition:
        if self._drain.has_begun:
            return "draining"
        is_old = time.monotonic() > self._surveyed + _REUSE_SECONDS
        if self._survey is None or (self._survey.done() and is_old):
            self._survey, self._surveyed = asyncio.create_task(self.survey()), time.monotonic()
        return (await asyncio.shield(self._survey)).status

    async def survey(self) -> Health:
        engines = await self._gateway.all_stats()
        return assess(await self._gateway.supervisor.status(), engines, self._stuck_seconds)


def assess(
    cluster: ClusterStatus,
    engines: Mapping[tuple[str, str], EngineStats | None],
    stuck_seconds: float,
) -> Health:
    """The server is stuck only if every model is: one bad model must not take out the rest."""
    replicas: defaultdict[str, set[Condition]] = defaultdict(set)
    for (uid, _), stats in engines.items():
        if stats is None or stats.step_seconds > stuck_seconds:
            replicas[uid].add("stuck")
        else:
            replicas[uid].add("busy" if stats.waiting else "ready")
    models: dict[str, Condition | ModelState] = {}
    for model in cluster.models:
        running = _overall(replicas[model.uid])
        models[model.uid] = running if model.state == "ready" or running == "stuck" else model.state

    status = _overall({_SERVER_CONDITION.get(state, "ready") for state in models.values()})
    return Health(status if cluster.workers else "degraded", len(cluster.workers), models)


def _overall(parts: set[Condition]) -> Condition:
    if parts == {"stuck"}:
        return "stuck"
    if parts & {"stuck", "degraded"}:
        return "degraded"
    return "busy" if "busy" in parts else "ready"
