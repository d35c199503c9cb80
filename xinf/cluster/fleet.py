"""What the supervisor believes about its workers: their reports, and the orders on their way.

An order shows in that view from the moment it is given, so nothing waits for a worker's answer
and nothing is ordered twice.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from xinf.cluster.state import Assignment, ReplicaStatus, WorkerReport
from xinf.model.spec import HubRepo, ModelSpec
from xinf.model.survey import Survey
from xinf.protocol.cache import CachedModel

logger = logging.getLogger(__name__)


class WorkerHandle(Protocol):
    async def start_replica(self, assignment: Assignment) -> WorkerReport: ...

    async def stop_replica(self, replica_id: str, drain_seconds: float) -> WorkerReport: ...

    async def survey(self, spec: ModelSpec) -> Survey: ...

    async def refresh(self) -> WorkerReport: ...

    async def free_port(self) -> int: ...

    async def cached_models(self) -> list[CachedModel]: ...

    async def remove_cached(
        self, version: str, launched: Mapping[str, HubRepo | Path], dry_run: bool
    ) -> list[str]: ...

    async def logs(self, launch_id: str, lines: int) -> str: ...


@dataclass(frozen=True, slots=True)
class Placed:
    """A replica, and the address of its worker."""

    worker: str
    status: ReplicaStatus


@dataclass(slots=True)
class _Member:
    report: WorkerReport
    heard: float
    former_incarnation: str | None = None
    starting: dict[str, Assignment] = field(default_factory=dict)  # not yet in a report
    stopping: dict[str, bool] = field(default_factory=dict)  # whether it is graceful
    trouble: str | None = None
    trouble_until: float = 0.0

    def view(self) -> WorkerReport:
        if not self.starting and not self.stopping:
            return self.report
        replicas = (
            replace(r, stage="draining") if r.id in self.stopping and r.stage != "failed" else r
            for r in (*self.report.replicas, *map(ReplicaStatus, self.starting.values()))
        )
        return replace(self.report, replicas=tuple(replicas))


class Fleet:
    def __init__(self, timeout: float, expected: Collection[str], now: float) -> None:
        """The `expected` workers were there before a restart, and get `timeout` to report."""
        self.timeout = timeout
        self._members: dict[str, _Member] = {}  # by address
        self._expected = set(expected)
        self._expected_until = now + timeout

    @property
    def is_complete(self) -> bool:
        """Whether a replica that no report shows can be taken not to exist."""
        return not self._expected

    @property
    def addresses(self) -> set[str]:
        """Of the workers that are live or expected."""
        return self._members.keys() | self._expected

    def reports(self) -> list[WorkerReport]:
        return [member.view() for member in self._members.values()]

    def troubles(self) -> dict[str, str]:
        """Why each worker that cannot take a new replica cannot."""
        return {
            address: member.trouble or f"The worker at {address} is shutting down."
            for address, member in self._members.items()
            if member.trouble or member.report.is_leaving
        }

    def workers_running(self, launch_id: str) -> set[str]:
        return {w.address for w in self.reports() for r in w.replicas if r.launch_id == launch_id}

    def record(self, report: WorkerReport, now: float) -> list[ReplicaStatus]:
        """Take in a report. Returns the replicas that it shows were lost to a restart."""
        self._expected.discard(report.address)
        member = self._members.get(report.address)
        if member is None:
            if report.is_leaving and not report.replicas:
                return []
            logger.info("Worker %s has joined.", report.address)
            self._members[report.address] = _Member(report, now)
        elif report.incarnation == member.report.incarnation:
            member.heard = now
            if report.version > member.report.version:
                member.report = report
                for replica in report.replicas if member.starting else ():
                    member.starting.pop(replica.id, None)
                present = {replica.id for replica in report.replicas} | member.starting.keys()
                member.stopping = {
                    id_: how for id_, how in member.stopping.items() if id_ in present
                }
        elif report.incarnation != member.former_incarnation:
            logger.warning("Worker %s has restarted.", report.address)
            self._members[report.address] = _Member(report, now, member.report.incarnation)
            return list(member.report.replicas)
        return []

    def expire(self, now: float) -> Iterator[WorkerReport]:
        """Drop the workers that have been silent too long, and yield their last reports."""
        if now >= self._expected_until:
            self._expected.clear()
        for address, member in list(self._members.items()):
            if now >= member.trouble_until:
                member.trouble = None
            if member.report.is_leaving and not member.report.replicas:
                logger.info("Worker %s has left.", address)
                del self._members[address]
            elif now - member.heard > self.timeout:
                logger.warning("Worker %s is lost: silent for %g s.", address, self.timeout)
                yield self._members.pop(address).report

    def excuse(self, seconds: float, now: float) -> None:
        """The supervisor itself stood still for this long, so the silence was not the workers'."""
        self._expected_until += seconds
        for member in self._members.values():
            member.heard = min(member.heard + seconds, now)

    def host_of(self, worker: str) -> str:
        return self._members[worker].report.host

    def begin_start(self, worker: str, assignment: Assignment) -> None:
        self._members[worker].starting[assignment.replica_id] = assignment

    def end_start(self, worker: str, replica_id: str) -> None:
        if member := self._members.get(worker):
            member.starting.pop(replica_id, None)

    def begin_stop(self, worker: str, replica_id: str, is_graceful: bool) -> bool:
        """False if it was ordered before. A graceful stop can be followed by an abrupt one."""
        member = self._members[worker]
        if member.stopping.get(replica_id) in (is_graceful, False):
            return False
        if replica_id in member.starting:  # the stop could overtake the start
            return False
        member.stopping[replica_id] = is_graceful
        return True

    def cancel_stop(self, worker: str, replica_id: str) -> None:
        if member := self._members.get(worker):
            member.stopping.pop(replica_id, None)

    def shun(self, worker: str, trouble: str, now: float) -> None:
        """Give no new replica, for a while, to a worker that did not take an order."""
        logger.warning("Worker %s did not take an order: %s", worker, trouble)
        if member := self._members.get(worker):
            member.trouble, member.trouble_until = trouble, now + self.timeout
