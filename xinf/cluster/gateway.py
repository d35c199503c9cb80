"""The API's door to the cluster. It asks the supervisor where a model is, then goes direct."""

from xinf.cluster.link import Generation, ReplicaLink
from xinf.cluster.replica import Replica
from xinf.cluster.supervisor import Supervisor
from xinf.cluster.transport import connect
from xinf.engine.engine import EngineStats
from xinf.model.llm.generation import GenerationRequest


class Gateway:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._links: dict[str, ReplicaLink] = {}  # by replica id

    async def generate(self, uid: str, request: GenerationRequest, name: str | None) -> Generation:
        return await (await self._link(uid)).generate(request, name)

    async def abort(self, uid: str, name: str) -> bool:
        return await (await self._link(uid)).abort(name)

    async def stats(self, uid: str) -> EngineStats:
        return await (await self._link(uid)).replica.stats()

    async def _link(self, uid: str) -> ReplicaLink:
        replica = await self.supervisor.route(uid)
        if replica.id not in self._links:
            # A new replica often means that an old one is gone.
            serving = await self.supervisor.replica_ids()
            self._links = {id_: link for id_, link in self._links.items() if id_ in serving}
            link = ReplicaLink(connect(Replica, replica.address, replica.id))
            return self._links.setdefault(replica.id, link)
        return self._links[replica.id]
