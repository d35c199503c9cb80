"""Compares what should run with what does. Pure, so it is tested without a cluster."""

from collections.abc import Collection
from dataclasses import dataclass

from xinf.cluster.state import Launch, WorkerReport


@dataclass(frozen=True, slots=True)
class Start:
    worker: str
    launch: Launch


@dataclass(frozen=True, slots=True)
class Stop:
    worker: str
    replica_id: str


def reconcile(
    launches: Collection[Launch], reports: Collection[WorkerReport]
) -> list[Start | Stop]:
    """The actions that leave each launch with one replica, and no replica without a launch."""
    actions: list[Start | Stop] = []
    unserved = {launch.id: launch for launch in launches}
    load = dict.fromkeys((report.address for report in reports), 0)
    for report in reports:
        for replica in report.replicas:
            if unserved.pop(replica.launch_id, None) is None:
                actions.append(Stop(report.address, replica.id))
            else:
                load[report.address] += 1
    if load:
        for launch in unserved.values():
            worker = min(load, key=load.__getitem__)
            load[worker] += 1
            actions.append(Start(worker, launch))
    return actions
