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
from typing import Any
from uuid import uuid4

from xinf.cluster.backlog import Backlog
from xinf.cluster.deployment import Deployment
from xinf.cluster.deployments import Deployments
from xinf.cluster.fleet import Fleet, WorkerHandle
from xinf.cluster.groups import Group, groups_in
from xinf.cluster.placement import Spot
from xinf.cluster.reconcile import Decision, Plan, Stop, reconcile
from xinf.cluster.restarts import Crash
from xinf.cluster.state import Assignment, Launch, ReplicaStatus, WorkerReport
from xinf.cluster.store import Store
from xinf.cluster.surveyor import Surveyor
from xinf.cluster.timing import Timing
from xinf.errors import UnavailableError, XinfError
from xinf.model.memory import Node

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25  # between passes when nothing happens, for the sake of timeouts
_PAUSE_SECONDS = 2.0  # a longer gap between passes means that this process stood still
_REST_RATIO = 4  # the loop shares its thread with the API, so it rests this much longer than it ran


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
        self.surveyor = Surveyor(self.fleet, connect, self.record, self.next_pass, clock)
        self._ready_since: dict[str, float] = {}  # by group id
        self._serving: dict[str, Group] = {}  # by id: those that may have requests
        self._loading: set[str] = set()  # replicas with adapters that this supervisor has started
        self._failed: set[str] = set()  # group ids, while any of their parts is reported
        self._preparing: dict[Deployment, asyncio.Task[None]] = {}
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
            self._lose_part(replica, f"The worker at {report.address} has restarted.")
        self.nudge()

    def step(self) -> None:
        """One pass: take stock, plan, and give the orders."""
        now = self.clock()
        for report in self.fleet.expire(now):
            for replica in report.replicas:
                self._lose_part(replica, f"The worker at {report.address} has stopped answering.")
        self._remember_workers()
        self._backlog.flush_if_due()
        for deployment, preparing in list(self._preparing.items()):
            if deployment.ending is not None or preparing.done():
                self._preparing.pop(deployment).cancel()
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

    def _observe(self, now: float) -> None:
        """Give each deployment its replicas, and note those that are ready, failed or lost."""
        by_launch = {deployment.launch.id: deployment for deployment in self.deployments.all()}
        were_ready = {deployment: deployment.ready for deployment in by_launch.values()}
        for deployment in by_launch.values():
            deployment.replicas, deployment.ready = [], []
        ready_since, failed, accounted_for, crashes = {}, set(), set(), []
        were_serving, self._serving = self._serving, {}
        for group in groups_in(self.fleet.reports()):
            if (owner := by_launch.get(group.assignment.launch.id)) is None:
                continue
            owner.replicas += group.parts
            owner.was_placed = True
            if group.stage in ("ready", "draining"):
                self._serving[group.id] = group
            if group.stage == "ready":
                owner.ready.append(group.head)
                self._note_adapters(owner, group.head.status)
                ready_since[group.id] = self._ready_since.get(group.id, now)
            elif group.id in self._failed or group.culprit:  # one crash, however many parts follow
                failed.add(group.id)
                if group.id not in self._failed:
                    crashes.append((owner, group, now - self._ready_since.get(group.id, now)))
            else:
                earlier_group = were_serving.get(group.id)
                if earlier_group and (left := group.leaver_since(earlier_group)):
                    self._lose_part(left.status, f"The worker at {left.worker} is shutting down.")
                continue
            accounted_for.add(group.head.status.id)
        self._ready_since, self._failed = ready_since, failed
        for deployment, earlier in were_ready.items():
            if any(placed.status.id not in accounted_for for placed in earlier):
                deployment.restarts.forgive()  # a healthy replica went, through no fault of its own
        for owner, group, served_seconds in crashes:
            self._note_crash(owner, group, served_seconds, now)

    def _note_adapters(self, owner: Deployment, replica: ReplicaStatus) -> None:
        """A replica that has just loaded has read their files anew. An older one knows less."""
        if replica.id in self._loading:
            self._loading.remove(replica.id)
            started_with, wanted = replica.assignment.launch.adapters, owner.launch.adapters
            marks = {
                n: m for n, m in replica.adapter_marks.items() if wanted.get(n) == started_with[n]
            }
            self.deployments.update(owner, adapter_marks=owner.adapter_marks | marks)

    def _note_crash(self, owner: Deployment, group: Group, served: float, now: float) -> None:
        placed, error = group.failure
        self._lose(group.id, f"A replica of {owner.uid!r} has failed. {error}")
        if owner.info is None:
            self.deployments.fail(owner, error)
            return
        siblings = [each.status.id for each in owner.replicas]
        owner.restarts.note(Crash(placed.status.id, placed.worker, error, served), siblings, now)
        if owner.restarts.has_given_up:
            logger.error("Giving up on %s. %s", owner.uid, owner.problem)

    def _advance(self, deployment: Deployment, now: float) -> None:
        """The changes of state that need no placement."""
        if deployment.footprint is None:
            if deployment not in self._preparing:
                self._preparing[deployment] = self._in_background(self._prepare(deployment))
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
        elif deployment.has_other_files:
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
        ids = [uuid4().hex for _ in spot.parts]
        hosts = [self.fleet.host_of(part.worker) for part in spot.parts]
        if launch.adapters:
            self._loading.add(ids[0])
        orders = {}
        for rank, part in enumerate(spot.parts):
            sizes = part.reserved_bytes, part.kv_bytes
            order = Assignment(ids[rank], launch, part.gpus, *sizes, spot.pin)
            if spot.followers:
                node = Node(rank, len(hosts), hosts[rank], hosts[0], head_port=0)
                order = replace(order, group_id=ids[0], node=node, shard=part.shard)
            if part.shard and not part.shard.is_last:
                order = replace(order, next_stage=(spot.parts[rank + 1].worker, ids[rank + 1]))
            self.fleet.begin_start(part.worker, order)
            orders[part.worker] = order
        self._in_background(self._start(orders))

    async def _start(self, orders: dict[str, Assignment]) -> None:
        """The head first, which also says at what port the parts will meet."""
        port = 0
        try:
            for worker, order in orders.items():
                try:
                    if order.node is not None and order.shard is None:
                        port = port or await self.connect(worker).free_port()
                        order = replace(order, node=replace(order.node, head_port=port))
                    self.record(await self.connect(worker).start_replica(order))
                except XinfError as error:
                    self.fleet.shun(worker, error.message, self.clock())
                    return
        finally:
            for worker, order in orders.items():
                self.fleet.end_start(worker, order.replica_id)

    async def _stop(self, stop: Stop) -> None:
        seconds = self.timing.eviction_drain if stop.is_graceful else 0.0
        try:
            self.record(await self.connect(stop.worker).stop_replica(stop.replica_id, seconds))
        except XinfError as error:
            self.fleet.shun(stop.worker, error.message, self.clock())
            await asyncio.sleep(_PAUSE_SECONDS)  # before it is ordered again
            self.fleet.cancel_stop(stop.worker, stop.replica_id)

    async def _prepare(self, deployment: Deployment) -> None:
        try:
            launch, footprint = await self.surveyor.prepare(deployment)
            deployment.last_placed = self.clock()
            self.deployments.update(deployment, launch=launch, footprint=footprint)
        except XinfError as error:
            if not self._has_stopped:
                self.deployments.fail(deployment, error)
        finally:
            self.nudge()

    def _lose_part(self, part: ReplicaStatus, reason: str) -> None:
        shard = part.assignment.shard
        reason = f"{shard.title} is lost. {reason}" if shard else reason
        self._lose(part.assignment.group_id or part.id, reason)

    def _lose(self, replica_id: str, reason: str) -> None:
        for listener in self.on_replica_lost:
            listener(replica_id, UnavailableError(reason))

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
