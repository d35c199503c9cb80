"""The reconcile loop: the only code that starts or stops a replica.

A pass never waits. Each order travels in a task of its own, so a frozen worker holds up nobody.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol
from uuid import uuid4

from xinf.cluster.backlog import Backlog
from xinf.cluster.deployment import Deployment
from xinf.cluster.deployments import Deployments
from xinf.cluster.fleet import Fleet, Placed
from xinf.cluster.placement import Spot
from xinf.cluster.reconcile import Decision, Plan, Stop, reconcile
from xinf.cluster.restarts import Crash
from xinf.cluster.roster import Roster
from xinf.cluster.state import Assignment, Launch, ReplicaStatus, WorkerReport
from xinf.cluster.store import Store
from xinf.cluster.timing import Timing
from xinf.errors import LaunchError, UnavailableError, XinfError
from xinf.model.memory import Footprint

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25  # between passes when nothing happens, for the sake of timeouts
_PAUSE_SECONDS = 2.0  # a longer gap between passes means that this process stood still
_REST_RATIO = 4  # the loop shares its thread with the API, so it rests this much longer than it ran


class WorkerHandle(Protocol):
    async def start_replica(self, assignment: Assignment) -> WorkerReport: ...

    async def stop_replica(self, replica_id: str, drain_seconds: float) -> WorkerReport: ...

    async def measure(self, launch: Launch) -> Footprint: ...

    async def logs(self, launch_id: str, lines: int) -> str: ...


class Controller:
    def __init__(
        self,
        connect: Callable[[str], WorkerHandle],
        store: Store,
        timing: Timing,
        clock: Callable[[], float] = time.monotonic,
        local_worker: str | None = None,
    ) -> None:
        """A `local_worker` ends with this process, so a later supervisor does not wait for it."""
        self.connect = connect
        self.timing = timing
        self.clock = clock
        self._backlog = Backlog(store, clock)
        self.deployments = Deployments(store, self._backlog, clock)
        self.on_replica_lost: list[Callable[[str, XinfError], None]] = []
        self._store = store
        self._local_worker = local_worker
        self._remembered = set(store.read("workers"))
        self.fleet = Fleet(timing.worker_timeout, self._remembered, clock())
        self._ready_since: dict[str, float] = {}  # by replica id
        self._failed: set[str] = set()  # replica ids, while they are reported
        self._measuring: dict[Deployment, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_work = asyncio.Event()
        self._passed = asyncio.Event()
        self._has_stopped = False

    async def run(self) -> None:
        try:
            previous = self.clock()
            while True:
                started = self.clock()
                if started - previous > _PAUSE_SECONDS:
                    self.fleet.excuse(started - previous, started)
                previous = started
                self._has_work.clear()
                try:
                    self.step()
                except Exception:  # giving up would freeze the cluster
                    logger.exception("A reconcile pass failed.")
                    self._wake_waiters()
                await asyncio.sleep(min(_REST_RATIO * (self.clock() - started), TICK_SECONDS))
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK_SECONDS):
                        await self._has_work.wait()
        finally:
            self._has_stopped = True
            self._wake_waiters()
            for task in self._tasks:
                task.cancel()
            self._backlog.flush()

    def nudge(self) -> None:
        """Ask for a pass."""
        self._has_work.set()

    async def next_pass(self) -> None:
        if not self._has_stopped:
            await self._passed.wait()
        if self._has_stopped:
            raise UnavailableError("The server is shutting down.")

    def record(self, report: WorkerReport) -> None:
        for replica in self.fleet.record(report, self.clock()):
            self._lose(replica, f"The worker at {report.address} has restarted.")
        self.nudge()

    def step(self) -> None:
        """One pass: take stock, plan, and give the orders."""
        now = self.clock()
        for report in self.fleet.expire(now):
            for replica in report.replicas:
                self._lose(replica, f"The worker at {report.address} has stopped answering.")
        self._remember_workers()
        self._backlog.flush_if_due()
        for deployment, measuring in list(self._measuring.items()):
            if deployment.ending is not None or measuring.done():
                self._measuring.pop(deployment).cancel()
        self._observe(now)
        for deployment in self.deployments.all():
            self._advance(deployment, now)
        self._carry_out(self.plan(self.deployments.all()), now)
        self._observe(now)  # so that no request is routed to a replica that was just stopped
        self._wake_waiters()

    def plan(self, deployments: list[Deployment]) -> Plan:
        now, workers, is_complete = self.clock(), self.fleet.addresses, self.fleet.is_complete
        wanted = [
            deployment.wanted(now, self.timing.min_residence, workers, is_complete)
            for deployment in sorted(deployments, key=lambda each: each.wanted_since)
            if deployment.footprint is not None
        ]
        return reconcile(wanted, self.fleet.reports(), self.fleet.troubles())

    async def measure(self, deployment: Deployment) -> Footprint:
        """Ask the workers that could run it in turn, until one can tell."""
        deadline = self.clock() + self.timing.worker_timeout
        shunned: set[str] = set()
        failures: dict[str, LaunchError] = {}
        while True:
            workers = await self._workers_for(deployment, deadline)
            if (worker := next((each for each in workers if each not in failures), None)) is None:
                worker, cause = failures.popitem()
                message = f"{cause.message} (On the worker at {worker}.)"
                raise LaunchError(message, param=cause.param, code=cause.code)
            try:
                call = self.connect(worker).measure(deployment.launch)
                return await self._while_alive(worker, call)
            except LaunchError as error:
                logger.warning("Worker %s could not measure %s: %s", worker, deployment.uid, error)
                failures[worker], deployment.suspect = error, worker
            except UnavailableError as error:
                if self._has_stopped or (worker in shunned and not deployment.is_inherited):
                    raise
                shunned.add(worker)
                self._shun(worker, error)

    async def _workers_for(self, deployment: Deployment, deadline: float) -> list[str]:
        """Waits for one to join: until `deadline`, or without end for an inherited launch."""
        while True:
            roster = Roster(self.fleet.reports(), self.fleet.troubles())
            constraints = deployment.constraints(self.fleet.addresses)
            if (error := roster.why_none(constraints)) is None:
                return roster.workers(constraints)
            may_join = isinstance(error, UnavailableError) or not self.fleet.is_complete
            if not (deployment.is_inherited or (may_join and self.clock() < deadline)):
                raise error
            await self.next_pass()

    def _observe(self, now: float) -> None:
        """Give each deployment its replicas, and note those that are ready, failed or lost."""
        by_launch = {deployment.launch.id: deployment for deployment in self.deployments.all()}
        were_ready = {deployment: deployment.ready for deployment in by_launch.values()}
        for deployment in by_launch.values():
            deployment.replicas, deployment.ready = [], []
        ready_since, failed, crashes = {}, set(), []
        for report in self.fleet.reports():
            for replica in report.replicas:
                if (owner := by_launch.get(replica.launch_id)) is None:
                    continue
                placed = Placed(report.address, replica)
                owner.replicas.append(placed)
                if replica.stage == "ready":
                    owner.ready.append(placed)
                    ready_since[replica.id] = self._ready_since.get(replica.id, now)
                elif replica.stage == "failed":
                    failed.add(replica.id)
                    if replica.id not in self._failed:
                        served_seconds = now - self._ready_since.get(replica.id, now)
                        crashes.append((owner, placed, served_seconds))
        self._ready_since, self._failed = ready_since, failed
        accounted_for = ready_since.keys() | failed
        for deployment, earlier in were_ready.items():
            if deployment.replicas and not deployment.was_placed:
                self._note_first_placement(deployment)
            if any(placed.status.id not in accounted_for for placed in earlier):
                deployment.restarts.forgive()  # a healthy replica went, through no fault of its own
        for owner, placed, served_seconds in crashes:
            self._note_crash(owner, placed, served_seconds, now)

    def _note_first_placement(self, deployment: Deployment) -> None:
        """Settle `n_gpu: auto`, so that a model on a GPU never moves to a CPU."""
        deployment.was_placed, launch = True, deployment.launch
        if launch.constraints.n_gpu is None:
            n_gpu = len(deployment.replicas[0].status.assignment.gpus)
            settled = replace(launch, constraints=replace(launch.constraints, n_gpu=n_gpu))
            self.deployments.update(deployment, launch=settled)

    def _note_crash(self, owner: Deployment, placed: Placed, served: float, now: float) -> None:
        replica = placed.status
        error = replica.error or LaunchError("Its worker gave no cause.")
        self._lose(replica, f"A replica of {owner.uid!r} has failed. {error}")
        if owner.info is None:
            self.deployments.fail(owner, error)
            return
        siblings = [each.status.id for each in owner.replicas]
        owner.restarts.note(Crash(replica.id, placed.worker, error, served), siblings, now)
        if owner.restarts.has_given_up:
            logger.error("Giving up on %s. %s", owner.uid, owner.problem)

    def _advance(self, deployment: Deployment, now: float) -> None:
        """The changes of state that need no placement."""
        if deployment.footprint is None:
            if deployment not in self._measuring:
                self._measuring[deployment] = self._in_background(self._measure(deployment))
            return
        if self.fleet.is_complete:
            deployment.may_have_strays = False
        stages = {placed.status.stage for placed in deployment.replicas}
        if stages - {"pending"}:
            deployment.last_placed = now
        if stages & {"pending", "downloading", "loading"}:
            deployment.last_loading = now
        if len(deployment.ready) >= deployment.replica_count and deployment.info is None:
            deployment.last_loading = now
            self.deployments.update(deployment, info=deployment.ready[0].status.info)
        elif deployment.is_idle(now):
            logger.info("%s has been idle, and goes to sleep.", deployment.uid)
            self.deployments.update(deployment, is_asleep=True)

    def _carry_out(self, plan: Plan, now: float) -> None:
        for stop in plan.stops:
            if self.fleet.begin_stop(stop.worker, stop.replica_id, stop.is_graceful):
                self._in_background(self._stop(stop))
        for deployment in self.deployments.all():
            decision = plan.decisions.get(deployment.launch.id, Decision())
            for spot in decision.now:
                deployment.last_loading = now
                self._order_start(deployment.launch, spot)
            for victim in decision.evictions:
                logger.info("Evicting %s to make room for %s.", victim.launch.uid, deployment.uid)
                self.deployments.update(self.deployments.find(victim.launch.uid), is_asleep=True)
                self.nudge()
            refusal = deployment.refusal = decision.refusal
            if refusal and deployment.info is None and not deployment.is_inherited:
                is_patient = now < deployment.last_placed + self.timing.worker_timeout
                if not (is_patient and isinstance(refusal, UnavailableError)):
                    self.deployments.fail(deployment, refusal)
                    self.nudge()

    def _order_start(self, launch: Launch, spot: Spot) -> None:
        assignment = Assignment(uuid4().hex, launch, spot.gpus, spot.reserved_bytes, spot.kv_bytes)
        self.fleet.begin_start(spot.worker, assignment)
        self._in_background(self._start(spot.worker, assignment))

    async def _start(self, worker: str, assignment: Assignment) -> None:
        try:
            self.record(await self.connect(worker).start_replica(assignment))
        except XinfError as error:
            self._shun(worker, error)
        finally:
            self.fleet.end_start(worker, assignment.replica_id)

    async def _stop(self, stop: Stop) -> None:
        seconds = self.timing.eviction_drain if stop.is_graceful else 0.0
        try:
            self.record(await self.connect(stop.worker).stop_replica(stop.replica_id, seconds))
        except XinfError as error:
            self._shun(stop.worker, error)
            await asyncio.sleep(_PAUSE_SECONDS)  # before it is ordered again
            self.fleet.cancel_stop(stop.worker, stop.replica_id)

    async def _measure(self, deployment: Deployment) -> None:
        try:
            footprint = await self.measure(deployment)
            deployment.last_placed = self.clock()
            self.deployments.update(deployment, footprint=footprint)
        except XinfError as error:
            if not self._has_stopped:
                self.deployments.fail(deployment, error)
        finally:
            self.nudge()

    async def _while_alive(self, worker: str, call: Coroutine[Any, Any, Footprint]) -> Footprint:
        """Measuring may be slow, so only the loss of the worker cuts it short."""
        task = asyncio.create_task(call)
        try:
            while not task.done():
                if worker not in self.fleet.addresses:
                    raise UnavailableError(f"The worker at {worker} has stopped answering.")
                await asyncio.wait([task], timeout=TICK_SECONDS)
            return task.result()
        finally:
            task.cancel()

    def _shun(self, worker: str, error: XinfError) -> None:
        logger.warning("Worker %s did not take an order: %s", worker, error)
        self.fleet.shun(worker, error.message, self.clock())

    def _lose(self, replica: ReplicaStatus, reason: str) -> None:
        for listener in self.on_replica_lost:
            listener(replica.id, UnavailableError(reason))

    def _remember_workers(self) -> None:
        addresses = {address for address in self.fleet.addresses if address != self._local_worker}
        if addresses != self._remembered:
            rows = dict.fromkeys(addresses, "{}")
            self._backlog.add("workers", partial(self._store.replace, "workers", rows))
            self._remembered = addresses

    def _wake_waiters(self) -> None:
        self._passed.set()
        self._passed = asyncio.Event()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
