"""A replica as the supervisor counts it: one process, or one on each of several workers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from xinf.cluster.fleet import Placed
from xinf.cluster.stages import NEXT_STAGE_LOST
from xinf.cluster.state import Assignment, WorkerReport
from xinf.errors import LaunchError, XinfError

# The stages of a part that is not on its way out, from the furthest along.
ALIVE = ("ready", "loading", "downloading", "pending")


@dataclass(frozen=True, slots=True)
class Group:
    """The parts of one replica that the workers report."""

    id: str
    parts: tuple[Placed, ...]  # by rank
    stage: str  # that of its slowest part, or "incomplete", "draining" or "failed"

    @classmethod
    def of(cls, group_id: str, parts: list[Placed]) -> Self:
        node = parts[0].status.assignment.node
        if node is None:
            return cls(group_id, (parts[0],), parts[0].status.stage)
        parts = sorted(parts, key=lambda part: part.status.assignment.rank)
        stages = [part.status.stage for part in parts]
        stage: str
        if "failed" in stages or "draining" in stages[1:]:
            stage = "failed"
        elif len(parts) < node.count:
            stage = "incomplete"
        else:
            stage = "draining" if "draining" in stages else max(stages, key=ALIVE.index)
        return cls(group_id, tuple(parts), stage)

    @property
    def head(self) -> Placed:
        """The part that takes requests, unless the group is incomplete."""
        return self.parts[0]

    @property
    def assignment(self) -> Assignment:
        return self.head.status.assignment

    @property
    def culprit(self) -> Placed | None:
        """A part that has crashed."""
        return next((part for part in self.parts if part.status.stage == "failed"), None)

    @property
    def failure(self) -> tuple[Placed, XinfError]:
        """The part that is to blame, and why. A stage may be reporting the loss of the next."""
        crashed = [part for part in self.parts if part.status.stage == "failed"]
        part = next((each for each in crashed if not _blames_next(each)), crashed[-1])
        error = part.status.error or LaunchError("Its worker gave no cause.")
        if _blames_next(part):
            rank = part.status.assignment.rank + 1
            blamed = next((p for p in self.parts if p.status.assignment.rank == rank), None)
            if blamed is None:
                return part, error
            part = blamed
        return part, as_loss_of(part, error)

    def leaver_since(self, earlier: Self) -> Placed | None:
        """A later part that is on its way out or gone. With no requests of its own, it is quick."""
        staying = {part.status.id for part in self.parts if part.status.stage in ALIVE}
        return next((part for part in earlier.parts[1:] if part.status.id not in staying), None)


def as_loss_of(part: Placed, error: XinfError) -> XinfError:
    """The error, which names the part if that is a stage."""
    if (shard := part.status.assignment.shard) is None:
        return error
    message = f"{shard.title}, on the worker at {part.worker}, is lost. {error}"
    return type(error)(message, param=error.param, code=error.code)


def _blames_next(part: Placed) -> bool:
    return part.status.error is not None and part.status.error.code == NEXT_STAGE_LOST


def groups_in(reports: Iterable[WorkerReport]) -> list[Group]:
    parts: defaultdict[str, list[Placed]] = defaultdict(list)
    for report in reports:
        for replica in report.replicas:
            parts[replica.assignment.group_id or replica.id].append(Placed(report.address, replica))
    return [Group.of(group_id, found) for group_id, found in parts.items()]
