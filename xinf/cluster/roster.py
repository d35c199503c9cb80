"""Which workers and devices a launch may use, however much memory they have."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from xinf.cluster.state import Constraints, Device, WorkerReport
from xinf.errors import InvalidRequestError, UnavailableError, XinfError

_MOST_LISTED = 4


class Roster:
    """The workers in `troubles` are given nothing, for the reason that it holds."""

    def __init__(self, reports: Iterable[WorkerReport], troubles: Mapping[str, str] = {}) -> None:
        self.reports = {report.address: report for report in reports}
        self._troubles = troubles

    def workers(self, constraints: Constraints) -> list[str]:
        return [address for address in self._named(constraints) if address not in self._troubles]

    def gpus(self, worker: str) -> list[Device]:
        return [device for device in self.reports[worker].devices if device.kind != "cpu"]

    def gpu_count(self, constraints: Constraints) -> int:
        """For each replica. A model too big for the GPUs is refused, not quietly run on a CPU."""
        if constraints.n_gpu is None:
            return int(any(map(self.gpus, self._named(constraints))))
        return constraints.n_gpu

    def devices(self, worker: str, constraints: Constraints, gpu_count: int) -> list[Device]:
        if not gpu_count:
            return [device for device in self.reports[worker].devices if device.kind == "cpu"]
        allowed = constraints.gpu_idx
        return [device for device in self.gpus(worker) if not allowed or device.index in allowed]

    def why_none(self, constraints: Constraints) -> XinfError | None:
        """Why no worker will do. An `UnavailableError` may pass by itself."""
        if not self.reports:
            return UnavailableError("The cluster has no worker. Start one with `xinf worker`.")
        if not (named := self._named(constraints)):
            return InvalidRequestError(
                f"worker_ip: no worker is at {constraints.worker_ip}. "
                f"There are {abridged(sorted(self.reports), ', ')}.",
                param="worker_ip",
            )
        if not (usable := self.workers(constraints)):
            return UnavailableError(abridged([self._troubles[address] for address in named], " "))
        count = self.gpu_count(constraints)
        able = [a for a in named if len(self.devices(a, constraints, count)) >= count]
        if able and all(address in self._troubles for address in able):
            return UnavailableError(abridged([self._troubles[address] for address in able], " "))
        if not able:
            among = f" among {list(constraints.gpu_idx)}" if constraints.gpu_idx else ""
            offers = [f"{a} has {[gpu.index for gpu in self.gpus(a)] or 'none'}" for a in usable]
            return InvalidRequestError(
                f"Each replica needs {count} GPU{'s' * (count > 1)}{among}, and no worker has "
                f"that: {abridged(offers, '; ')}.",
                param="gpu_idx" if constraints.gpu_idx else "n_gpu",
            )
        return None

    def _named(self, constraints: Constraints) -> list[str]:
        if (name := constraints.worker_ip) is None:
            return list(self.reports)
        return [
            address
            for address, report in self.reports.items()
            if name in (address, _host(address), report.host)
        ]


def or_its_host(constraints: Constraints, addresses: Collection[str]) -> Constraints:
    """A worker's port changes at each start, so its host stands in for an address that is gone."""
    name = constraints.worker_ip
    if name is None or name in addresses or _host(name) not in map(_host, addresses):
        return constraints
    return replace(constraints, worker_ip=_host(name))


def _host(address: str) -> str:
    return address.rpartition(":")[0]


def abridged(items: list[str], separator: str) -> str:
    others = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + f" (and {others} more)" * (others > 0)
