"""The downloaded models of the whole cluster. Each worker answers for its own disk."""

import asyncio
from pathlib import Path

from xinf.cluster.roster import Roster
from xinf.cluster.state import Constraints
from xinf.cluster.supervisor import Supervisor
from xinf.errors import NotFoundError
from xinf.model.spec import HubRepo
from xinf.protocol.cache import CachedModel


class Caches:
    """Those of the workers that `worker_ip` names, or of all."""

    def __init__(self, supervisor: Supervisor, worker_ip: str | None) -> None:
        self._supervisor = supervisor
        self._connect = supervisor.controller.connect
        roster = Roster(supervisor.controller.fleet.reports())
        named = Constraints(worker_ip=worker_ip)
        self._workers = sorted(roster.workers(named))
        if worker_ip is not None and not self._workers and (refusal := roster.why_none(named)):
            raise refusal

    async def models(self, name: str | None) -> list[CachedModel]:
        """`name` is a family's or a repository's."""
        owners = self._supervisor.registry.names_by_repo()
        lists = await asyncio.gather(*(self._connect(w).cached_models() for w in self._workers))
        models = (
            model.model_copy(
                update={"worker": worker, "model_name": owners.get(model.model_id, model.model_id)}
            )
            for worker, found in zip(self._workers, lists, strict=True)
            for model in found
        )
        return [
            model
            for model in models
            if not name or name.lower() in (model.model_name.lower(), model.model_id.lower())
        ]

    async def deletable(self, version: str) -> list[str]:
        """The paths that `remove` would delete, or its refusal."""
        return await self._remove(version, dry_run=True)

    async def remove(self, version: str) -> None:
        if not await self.deletable(version):  # first, so that one worker's refusal stops all
            raise NotFoundError(
                f"No worker has {version!r:.300} in its cache. `xinf cached` lists the versions.",
                param="model_version",
            )
        await self._remove(version, dry_run=False)

    async def _remove(self, version: str, dry_run: bool) -> list[str]:
        paths = []
        for worker in self._workers:  # in turn, since some may share a disk
            paths += await self._connect(worker).remove_cached(version, self._launched(), dry_run)
        return list(dict.fromkeys(paths))

    def _launched(self) -> dict[str, HubRepo | Path]:
        """On any worker, whether asleep, on its way or draining."""
        reports = self._supervisor.controller.fleet.reports()
        launches = [replica.assignment.launch for each in reports for replica in each.replicas]
        launches += [deployment.launch for deployment in self._supervisor.deployments.all()]
        return {launch.uid: launch.spec.source for launch in launches}
