"""Which workers and devices a launch may use, however much memory they have."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

from xinf.cluster.state import Constraints, Device, WorkerReport
from xinf.errors import InvalidRequestError, UnavailableError, XinfError
from xinf.model.backends import Backend, objection
from xinf.model.spec import ModelSpec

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

    def equipped(self, constraints: Constraints) -> list[str]:
        """The workers that have the devices for it, in trouble or not."""
        count = self.gpu_count(constraints)
        named = self._named(constraints)
        return [each for each in named if len(self.devices(each, constraints, count)) >= count]

    def unfit(
        self, backend: type[Backend], spec: ModelSpec, constraints: Constraints
    ) -> dict[str, str]:
        """Why the engine cannot run the model, for each equipped worker where it cannot."""
        is_cpu = not self.gpu_count(constraints)
        judge = cache(partial(objection, backend, spec))  # most workers are alike
        reasons = {}
        for worker in self.equipped(constraints):
            kind = "cpu" if is_cpu else self.gpus(worker)[0].kind
            if reason := judge(kind, self.reports[worker].engines.get(backend.name)):
                reasons[worker] = reason
        return reasons

    def why_none(self, constraints: Constraints, unfit: Mapping[str, str] = {}) -> XinfError | None:
        """Why the workers will not do. An `UnavailableError` may pass by itself."""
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
        count, able = self.gpu_count(constraints), self.equipped(constraints)
        if not able:
            among = f" among {list(constraints.gpu_idx)}" if constraints.gpu_idx else ""
            offers = [f"{a} has {[gpu.index for gpu in self.gpus(a)] or 'none'}" for a in usable]
            return InvalidRequestError(
                f"Each replica needs {count} GPU{'s' * (count > 1)}{among}, and no worker has "
                f"that: {abridged(offers, '; ')}.",
                param="gpu_idx" if constraints.gpu_idx else "n_gpu",
            )
        return self._why_too_few(able, constraints, unfit)

    def _why_too_few(
        self, able: list[str], constraints: Constraints, unfit: Mapping[str, str]
    ) -> XinfError | None:
        needed, param = constraints.n_worker, constraints.span_param
        fit = [address for address in able if address not in unfit]
        reasons = abridged([f"On {address}, {unfit[address]}." for address in unfit], " ")
        if not fit:
            message = f"No worker can run its engine. {reasons}"
            return InvalidRequestError(message, param="model_engine", code="no_usable_engine")
        if max(map(len, self.circles(fit))) < needed:
            message = (
                f"{param}: each replica needs {needed} workers that can reach one another, and "
                f"those that can run it are {abridged(fit, ', ')}. {reasons}"
            )
            return InvalidRequestError(message.rstrip(), param=param)
        troubles = [self._troubles[address] for address in fit if address in self._troubles]
        if len(fit) - len(troubles) < needed:
            return UnavailableError(abridged(troubles, " "))
        return None

    def circles(self, workers: Iterable[str]) -> tuple[list[str], list[str]]:
        """Those that can reach one another. One on loopback is out of other hosts' reach."""
        circles: tuple[list[str], list[str]] = [], []
        for address in workers:
            circles[is_loopback(self.reports[address].host)].append(address)
        return circles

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


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _host(address: str) -> str:
    return address.rpartition(":")[0]


def abridged(items: list[str], separator: str) -> str:
    others = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + f" (and {others} more)" * (others > 0)
