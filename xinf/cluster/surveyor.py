"""What must be known before a launch is placed: its files, then its engine, then its memory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from xinf.cluster.choice import choose
from xinf.cluster.deployment import Deployment
from xinf.cluster.fleet import Fleet, WorkerHandle
from xinf.cluster.launches import as_surveyed
from xinf.cluster.polling import answers
from xinf.cluster.roster import Roster
from xinf.cluster.state import Launch, WorkerReport
from xinf.errors import InvalidRequestError, LaunchError, UnavailableError, XinfError
from xinf.model.memory import Footprint
from xinf.model.survey import Survey

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_REFRESH_SECONDS = 3.0


class Surveyor:
    def __init__(
        self,
        fleet: Fleet,
        connect: Callable[[str], WorkerHandle],
        record: Callable[[WorkerReport], None],
        next_pass: Callable[[], Awaitable[None]],
        clock: Callable[[], float],
    ) -> None:
        self._fleet = fleet
        self._connect = connect
        self._record = record
        self._next_pass = next_pass
        self._clock = clock

    async def prepare(self, deployment: Deployment) -> tuple[Launch, Footprint]:
        deadline = self._clock() + self._fleet.timeout
        files = await self._survey(deployment, deadline)
        try:
            launch = await self._choose(deployment, files, deadline)
            backend = launch.backend
            sizes = files.config, backend.held_bytes(launch.spec, files.config, files.weight_bytes)
            if launch.constraints.is_sharded:
                return launch, backend.staged_footprint(*sizes, launch.constraints.n_worker)
            if backend.has_stages and (n_gpu := max(p.n_gpu or 0 for p in launch.places)) > 1:
                backend.staged_footprint(*sizes, n_gpu, "n_gpu")  # for its refusal
            return launch, backend.footprint(*sizes)
        except XinfError:
            raise
        except Exception as error:  # a config can hold anything
            logger.exception("Could not plan %s", deployment.uid)
            name = deployment.launch.spec.name
            raise LaunchError(f"Cannot work out the needs of {name}: {error!r}.") from error

    async def refresh(self) -> None:
        """Have the workers look for engines now, as one may have been installed a moment ago."""
        calls = {r.address: self._connect(r.address).refresh() for r in self._fleet.reports()}
        for report in (await answers(calls, _REFRESH_SECONDS)).values():
            self._record(report)

    async def _choose(self, deployment: Deployment, files: Survey, deadline: float) -> Launch:
        is_fresh = False
        while True:
            await self._workers_for(deployment, deadline)
            if deployment.is_inherited and not self._fleet.is_complete:
                await self._next_pass()  # the first worker to come back may not be the best
                continue
            launch = as_surveyed(deployment.located(self._fleet.addresses), files)
            try:
                return choose(launch, Roster(self._fleet.reports()))
            except InvalidRequestError:
                if not is_fresh:
                    is_fresh = True
                    await self.refresh()
                elif self._fleet.is_complete or self._clock() >= deadline:
                    raise
                else:
                    await self._next_pass()

    async def _survey(self, deployment: Deployment, deadline: float) -> Survey:
        """Ask the workers that could run it in turn, until one can tell."""
        shunned: set[str] = set()
        failures: dict[str, LaunchError] = {}
        while True:
            workers = await self._workers_for(deployment, deadline)
            if (worker := next((each for each in workers if each not in failures), None)) is None:
                worker, cause = failures.popitem()
                message = f"{cause.message} (On the worker at {worker}.)"
                raise LaunchError(message, param=cause.param, code=cause.code)
            try:
                call = self._connect(worker).survey(deployment.launch.spec)
                return await self._while_alive(worker, call)
            except LaunchError as error:
                logger.warning("Worker %s could not survey %s: %s", worker, deployment.uid, error)
                failures[worker], deployment.suspect = error, worker
            except UnavailableError as error:
                if worker in shunned and not deployment.is_inherited:
                    raise
                shunned.add(worker)
                self._fleet.shun(worker, error.message, self._clock())

    async def _workers_for(self, deployment: Deployment, deadline: float) -> list[str]:
        """Waits for them to join: until `deadline`, or without end for an inherited launch."""
        while True:
            roster = Roster(self._fleet.reports(), self._fleet.troubles())
            places = deployment.located(self._fleet.addresses).places
            if (error := next(filter(None, map(roster.why_none, places)), None)) is None:
                return roster.workers(places[0])
            may_join = isinstance(error, UnavailableError) or not self._fleet.is_complete
            if not (deployment.is_inherited or (may_join and self._clock() < deadline)):
                raise error
            await self._next_pass()

    async def _while_alive(self, worker: str, call: Coroutine[Any, Any, Survey]) -> Survey:
        """A survey may be slow, so only the loss of the worker cuts it short."""
        task = asyncio.create_task(call)
        try:
            while not task.done():
                if worker not in self._fleet.addresses:
                    raise UnavailableError(f"The worker at {worker} has stopped answering.")
                await asyncio.wait([task], timeout=_LOOK_SECONDS)
            return task.result()
        finally:
            task.cancel()
