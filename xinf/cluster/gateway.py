"""The API's door to the models. It finds a replica for each request, and goes to it directly.

It shares a process with the supervisor and reads its view, so routing takes no round trip.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from xinf.cluster.deployment import Deployment
from xinf.cluster.fleet import Placed
from xinf.cluster.groups import as_loss_of
from xinf.cluster.joining import Doorman
from xinf.cluster.link import Generation, ReplicaLink, Request
from xinf.cluster.placement import NO_MEMORY
from xinf.cluster.polling import answers
from xinf.cluster.replica import Replica
from xinf.cluster.routing import Router
from xinf.cluster.supervisor import Supervisor, not_ready
from xinf.cluster.transport import connect
from xinf.engine.engine import EngineStats
from xinf.errors import InvalidRequestError, OverloadedError, UnavailableError, XinfError
from xinf.model.kinds import KINDS
from xinf.model.llm.generation import Prompt
from xinf.model.tasks import Task
from xinf.protocol.management import ModelType

_ASIDE_SECONDS = 2.0  # for calls that a frozen replica must not hold up
_SUSPICION_SECONDS = 1.0  # for which a replica that has failed a call gets no request
_DIAL = partial(connect, Replica)

T = TypeVar("T")


class Gateway:
    def __init__(
        self,
        supervisor: Supervisor,
        doorman: Doorman,
        dial: Callable[[str, str], Replica] = _DIAL,
    ) -> None:
        self.supervisor = supervisor
        self.doorman = doorman  # tells workers how to join
        self._controller = supervisor.controller
        self._controller.on_replica_lost.append(self._abandon)
        self._dial = dial
        self._router = Router()
        self._links: dict[str, ReplicaLink] = {}  # by replica id
        self._open: defaultdict[str, set[Generation]] = defaultdict(set)  # by uid

    async def generate(
        self, uid: str, request: Request, name: str | None, replica_id: str | None = None
    ) -> Generation:
        """Returns once a replica has admitted the request. Wakes the model if it sleeps.

        With `replica_id`, no other replica will do.
        """
        deployment = self._find(uid, request.kind if isinstance(request, Task) else "LLM")
        self._check_limit(deployment)
        move = None if replica_id else partial(self._admit, deployment)
        admit = move or self._link_to(uid, replica_id).admit
        generation = Generation(request, name, move, on_end=partial(self._release, deployment))
        self._open[uid].add(generation)
        deployment.open_requests += 1
        try:
            await admit(generation)
        except BaseException:
            generation.close()
            raise
        return generation

    async def tokenize(
        self, uid: str, prompt: Prompt, add_special_tokens: bool = True
    ) -> tuple[int, ...]:
        """What the model would read, even if that overflows its context. Wakes it if it sleeps."""
        return await self._ask(uid, lambda replica: replica.tokenize(prompt, add_special_tokens))

    async def detokenize(self, uid: str, token_ids: Sequence[int]) -> str:
        """The text of the tokens, special ones included. Wakes the model if it sleeps."""
        return await self._ask(uid, lambda replica: replica.detokenize(tuple(token_ids)))

    async def choose_replica(self, uid: str) -> str:
        """The id of one for a new context. Wakes the model if it sleeps."""
        deployment = self._find(uid, "LLM")

        async def choose() -> str | None:
            loads = {id_: link.load for id_, link in self._trusted_links(deployment).items()}
            return self._router.choose(uid, "", loads) if loads else None

        return await self._in_use(deployment, choose)

    def has_replica(self, uid: str, replica_id: str) -> bool:
        return self._ready(uid, replica_id) is not None

    def replica(self, uid: str, replica_id: str) -> Replica:
        return self._link_to(uid, replica_id).replica

    async def load_adapter(self, uid: str, name: str, path: str) -> None:
        """It is kept only if every ready replica can load it. Wakes the model if it sleeps."""
        deployment, adapters = self.supervisor.launched(uid), self.supervisor.adapters
        adapters.check_new(deployment, name)

        async def load() -> str | None:
            links = self._trusted_links(deployment).values()
            marks = [await link.ask(lambda r: r.load_adapter(name, path)) for link in links]
            return next(iter(marks), None)

        try:
            adapters.add(deployment, name, path, await self._in_use(deployment, load))
        except XinfError:
            if name not in deployment.launch.adapters:
                await self._unload(deployment, name)
            raise

    async def unload_adapter(self, uid: str, name: str) -> None:
        """Its requests under way finish with it."""
        deployment = self.supervisor.launched(uid)
        self.supervisor.adapters.remove(deployment, name)
        await self._unload(deployment, name)

    async def abort(self, uid: str, name: str) -> bool:
        """End the requests with this id or name. Each still gets its text so far."""
        uid = self.supervisor.deployments.find(self.supervisor.adapters.split(uid)[0]).uid
        found = [each for each in self._open.get(uid, ()) if name in (each.id, each.name)]
        for generation in found:
            await generation.abort()
        return bool(found)

    def end_all(self, error: XinfError) -> None:
        for generation in [each for same_model in self._open.values() for each in same_model]:
            generation.finish(error)

    async def stats(self, uid: str) -> EngineStats:
        """The sum over its ready replicas."""
        deployment = self.supervisor.deployments.find(uid)
        if not deployment.ready:
            raise not_ready(deployment)
        links = [self._link(placed) for placed in deployment.ready]
        return _total(await asyncio.gather(*(link.replica.stats() for link in links)))

    async def all_stats(self) -> dict[tuple[str, str], EngineStats | None]:
        """Of each ready replica, by uid and replica id. `None` if it did not answer in time."""
        calls = {
            (deployment.uid, placed.status.id): self._link(placed).replica.stats()
            for deployment in self.supervisor.deployments.all()
            for placed in deployment.ready
        }
        answered = await answers(calls, _ASIDE_SECONDS)
        return {key: answered.get(key) for key in calls}

    def _find(self, uid: str, kind: ModelType) -> Deployment:
        deployment = self.supervisor.deployments.find(uid)
        if (own := deployment.launch.spec.kind) is None:
            raise not_ready(deployment)
        if own != kind:
            raise InvalidRequestError(
                f"{uid!r} is {KINDS[own].noun}, not {KINDS[kind].noun}. "
                f"Call it at {KINDS[own].routes}.",
                param="model",
                code="wrong_model_type",
            )
        return deployment

    def _check_limit(self, deployment: Deployment) -> None:
        per_replica = deployment.launch.request_limits
        if per_replica is None:
            return
        limit = per_replica * deployment.replica_count
        if len(self._open.get(deployment.uid, ())) >= limit:
            raise OverloadedError(
                f"{deployment.uid} has the {limit} open requests that its request_limits allow. "
                "Try again shortly."
            )

    async def _ask(self, uid: str, question: Callable[[Replica], Awaitable[T]]) -> T:
        """Put a question that any replica can answer."""
        deployment = self._find(self.supervisor.adapters.resolve(uid)[0], "LLM")

        async def ask_one() -> T | None:
            links = self._trusted_links(deployment).values()
            return await min(links, key=lambda link: link.load).ask(question) if links else None

        return await self._in_use(deployment, ask_one)

    async def _in_use(
        self, deployment: Deployment, attempt: Callable[[], Awaitable[T | None]]
    ) -> T:
        """`_persist`, while the model is kept from sleeping."""
        deployment.open_requests += 1
        try:
            return await self._persist(deployment, attempt)
        finally:
            self._count_out(deployment)

    async def _unload(self, deployment: Deployment, name: str) -> None:
        """A replica that does not hear of it keeps the weights, but no request names them."""
        replicas = {p.status.id: self._link(p).replica for p in deployment.ready}
        await answers({id_: r.unload_adapter(name) for id_, r in replicas.items()}, _ASIDE_SECONDS)

    async def _admit(self, deployment: Deployment, generation: Generation) -> None:
        await self._persist(deployment, partial(self._offer, deployment, generation))

    async def _persist(
        self, deployment: Deployment, attempt: Callable[[], Awaitable[T | None]]
    ) -> T:
        """Repeat until a replica answers. If the model has none, wait a bounded time."""
        deadline = self._controller.clock() + self._controller.timing.request_wait
        failure: XinfError | None = None
        while True:
            if deployment.ending is not None:
                raise deployment.ending
            self.supervisor.wake(deployment)
            try:
                if (result := await attempt()) is not None:
                    return result
            except UnavailableError as error:
                failure = error
            if _is_hopeless(deployment) or self._controller.clock() >= deadline:
                raise failure if failure and deployment.ready else not_ready(deployment)
            if not self._trusted_links(deployment):
                await self._controller.next_pass()

    async def _offer(self, deployment: Deployment, generation: Generation) -> Generation | None:
        """`None` if it has no replica to ask. Only when every queue is full is it overloaded."""
        links, request = self._trusted_links(deployment), generation.request
        prompt = "" if isinstance(request, Task) else request.prompts[0]
        while links and not generation.has_ended:
            loads = {replica_id: link.load for replica_id, link in links.items()}
            link = links.pop(self._router.choose(deployment.uid, prompt, loads))
            try:
                await link.admit(generation)
            except OverloadedError:
                if not links:
                    raise
            else:
                return generation
        return generation if generation.has_ended else None

    def _trusted_links(self, deployment: Deployment) -> dict[str, ReplicaLink]:
        since = asyncio.get_running_loop().time() - _SUSPICION_SECONDS
        links = ((placed.status.id, self._link(placed)) for placed in deployment.ready)
        return {replica_id: link for replica_id, link in links if link.last_failure < since}

    def _ready(self, uid: str, replica_id: str | None) -> Placed | None:
        deployments = self.supervisor.deployments
        ready = deployments.find(uid).ready if uid in deployments else ()
        return next((placed for placed in ready if placed.status.id == replica_id), None)

    def _link_to(self, uid: str, replica_id: str | None) -> ReplicaLink:
        if (placed := self._ready(uid, replica_id)) is None:
            raise UnavailableError(f"This replica of {uid!r} has stopped.")
        return self._link(placed)

    def _link(self, placed: Placed) -> ReplicaLink:
        replica = placed.status
        if replica.id not in self._links:
            self._prune(self.supervisor.deployments.all())
            peer = self._dial(replica.address, replica.id)
            self._links[replica.id] = ReplicaLink(peer, partial(self._explain, placed))
        return self._links[replica.id]

    def _explain(self, placed: Placed, error: XinfError) -> XinfError:
        """Requests see a first stage go before its worker does. A terminated one is no loss."""
        is_wanted = placed.status.assignment.launch.uid in self.supervisor.deployments
        return as_loss_of(placed, error) if is_wanted else error

    def _prune(self, deployments: Iterable[Deployment]) -> None:
        """A new replica often means that an old one is gone."""
        ready = {placed.status.id for each in deployments for placed in each.ready}
        self._links = {id_: link for id_, link in self._links.items() if id_ in ready or link.load}

    def _abandon(self, replica_id: str, error: XinfError) -> None:
        if link := self._links.get(replica_id):
            link.fail(error)

    def _release(self, deployment: Deployment, generation: Generation) -> None:
        self._count_out(deployment)
        self._open[deployment.uid].discard(generation)
        if not self._open[deployment.uid]:
            del self._open[deployment.uid]

    def _count_out(self, deployment: Deployment) -> None:
        deployment.open_requests -= 1
        deployment.last_used = self._controller.clock()


def _is_hopeless(deployment: Deployment) -> bool:
    """Whether a request should be refused now, and not wait."""
    if deployment.state == "waking":  # even evicting every model that may go is not enough
        return deployment.refusal is not None and deployment.refusal.code == NO_MEMORY
    return deployment.state in ("launching", "failed")


def _total(parts: Sequence[EngineStats]) -> EngineStats:
    totals: dict[str, Any] = {}
    for name in (field.name for field in fields(EngineStats)):
        values = [getattr(part, name) for part in parts]
        totals[name] = max(values) if name in ("page_size", "step_seconds") else sum(values)
    return EngineStats(**totals)
