"""Which replica gets a request, and what becomes of it when that replica is lost."""

import asyncio
from uuid import uuid4

import pytest

from benchmarks.simulation import TIMING, SimulatedWorker, Simulation
from xinf.cluster.gateway import Gateway
from xinf.cluster.joining import Doorman
from xinf.cluster.outbox import Outbox
from xinf.cluster.routing import AFFINITY_SLACK, Router
from xinf.cluster.store import Store
from xinf.engine.request import SamplingParams
from xinf.errors import OverloadedError, UnavailableError
from xinf.model.llm.chat import Chat, Image, Message
from xinf.model.llm.deltas import Delta, Text, text_of
from xinf.model.llm.generation import Ending, GenerationRequest

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_a_request_goes_to_the_least_loaded_and_ties_take_turns():
    router, loads = Router(), {"a": 1, "b": 0, "c": 0}
    assert {router.choose("m", "Hi", loads) for _ in range(2)} == {"b", "c"}


def test_a_conversation_stays_with_its_cache_until_that_replica_is_crowded():
    router, opening = Router(), (Message("user", "Once upon a time. " * 10),)
    assert router.choose("m", Chat(opening), {"a": 0, "b": 1}) == "a"
    longer = Chat((*opening, Message("assistant", "Go on."), Message("user", "The end.")))
    assert router.choose("m", longer, {"a": AFFINITY_SLACK, "b": 0}) == "a"
    assert router.choose("m", longer, {"a": AFFINITY_SLACK + 1, "b": 0}) == "b"


def test_a_question_goes_where_its_image_is_cached():
    def asked(url, question):
        return Chat((Message("user", "").with_parts([Image(url, "here"), question]),))

    router = Router()
    router.choose("m", asked("data:,cat", "What?"), {"a": 0, "b": 1})
    assert router.choose("m", asked("data:,cat", "Where?"), {"a": 1, "b": 0}) == "a"
    assert router.choose("m", asked("data:,dog", "What?"), {"a": 1, "b": 0}) == "b"


def test_the_longest_shared_prefix_wins():
    router, system = Router(), "Be brief. " * 10
    router.choose("m", system + "x" * 200, {"a": 0, "b": 9})
    router.choose("m", system + "y" * 200, {"a": 9, "b": 0})
    assert router.choose("m", system + "x" * 300, {"a": 1, "b": 0}) == "a"


class Puppet:
    """Stands where a replica would, and says only what the test has it say."""

    def __init__(self):
        self.outbox = Outbox(abort=lambda _: None)
        self.request_ids = []
        self.is_full = self.is_frozen = self.is_dead = False

    async def submit(self, caller, request):
        if self.is_frozen:
            await asyncio.Future()
        if self.is_full:
            raise OverloadedError("The queue is full.")
        self.request_ids.append(request.id)
        self.outbox.open(request.id)

    async def tokenize(self, prompt, add_special_tokens):
        if self.is_dead:
            raise UnavailableError("It has crashed.")
        return tuple(prompt.encode())

    async def poll(self, caller, cursor):
        return await self.outbox.poll(cursor)

    async def abort(self, request_id):
        self.outbox.end(request_id, Ending("abort"))

    def say(self, text, ending=None):
        self.outbox.write(self.request_ids[-1], [Delta(0, Text(text))])
        if ending:
            self.outbox.end(self.request_ids[-1], ending)


class Stage(Simulation):
    """Two hosts with one replica of "m" each, behind a real gateway."""

    def __init__(self, store):
        super().__init__(store, [SimulatedWorker(address, [24]) for address in ("a:1", "b:1")])
        self.puppets = {address: Puppet() for address in self.workers}
        doorman = Doorman("unused", None, 0)
        self.gateway = Gateway(self.supervisor, doorman, lambda address, _: self.puppets[address])

    async def generate(self, uid="m"):
        request = GenerationRequest(uuid4().hex, ("Hi",), SamplingParams())
        return await self.gateway.generate(uid, request, name="r")

    def chosen_first(self):
        """The addresses of the replica that has the request, and of the other."""
        return sorted(self.puppets, key=lambda address: not self.puppets[address].request_ids)

    async def lose(self, *addresses):
        for address in addresses:
            self.workers[address].is_reachable = False
        await self.advance(TIMING.worker_timeout + 1)


@pytest.fixture
async def stage(tmp_path):
    with Store(tmp_path / "state.db") as store:
        stage = Stage(store)
        await stage.launch("m", 16, replica=2)
        await stage.converge()
        yield stage


async def test_a_request_without_a_token_moves_when_its_replica_is_lost(stage):
    generation = await stage.generate()
    chosen, other = stage.chosen_first()
    await stage.lose(chosen)
    stage.puppets[other].say("Hello", Ending("stop"))
    assert [text_of(deltas) async for deltas in generation] == ["Hello"]


async def test_a_request_that_has_sent_a_token_fails_and_is_not_repeated(stage):
    generation = await stage.generate()
    chosen, other = stage.chosen_first()
    stage.puppets[chosen].say("Hel")
    assert text_of(await anext(generation)) == "Hel"
    await stage.lose(chosen)
    with pytest.raises(UnavailableError, match="stopped answering"):
        await anext(generation)
    assert stage.puppets[other].request_ids == []


async def test_a_request_that_nobody_admits_waits_a_bounded_time(stage):
    for puppet in stage.puppets.values():
        puppet.is_frozen = True
    asking = asyncio.create_task(stage.generate())
    await stage.lose(*stage.workers)
    assert not asking.done()
    await stage.advance(TIMING.request_wait)
    with pytest.raises(UnavailableError, match=r"recovering\. The cluster has no worker"):
        await asking


async def test_a_request_that_waits_for_a_replica_can_be_aborted(stage):
    generation = await stage.generate()
    await stage.lose(*stage.workers)
    assert await stage.gateway.abort("m", "r")
    assert ([deltas async for deltas in generation], generation.ending.reason) == ([], "abort")
    assert stage.supervisor.deployments.find("m").open_requests == 0


async def test_a_model_is_overloaded_only_when_every_replica_is(stage):
    stage.puppets["a:1"].is_full = True
    for _ in range(2):
        (await stage.generate()).close()
    stage.puppets["b:1"].is_full = True
    with pytest.raises(OverloadedError):
        await stage.generate()


async def test_a_model_that_has_no_room_to_wake_says_so_at_once(stage):
    await stage.launch("sleeper", 3, idle_timeout=1)
    await stage.advance(3)
    await stage.launch("pinned", 3, replica=2)
    await stage.converge()
    asking = asyncio.create_task(stage.generate("sleeper"))
    await stage.advance(1)
    with pytest.raises(UnavailableError, match="not enough memory"):
        asking.result()


async def test_request_limits_count_the_open_requests_of_all_replicas(stage):
    await stage.launch("limited", 1, replica=2, request_limits=1)
    await stage.converge()
    first, _ = await stage.generate("limited"), await stage.generate("limited")
    with pytest.raises(OverloadedError, match=r"2 open requests .* request_limits"):
        await stage.generate("limited")
    first.close()
    await stage.generate("limited")


@pytest.mark.parametrize("dead", ["a:1", "b:1"])
async def test_tokenizing_passes_over_a_dead_replica(stage, dead):
    stage.puppets[dead].is_dead = True
    assert await stage.gateway.tokenize("m", "Hi") == (72, 105)


async def test_tokenizing_wakes_a_model_and_lets_it_sleep_again(stage):
    await stage.launch("sleeper", 3, idle_timeout=1)
    await stage.advance(3)
    deployment = stage.supervisor.deployments.find("sleeper")
    assert not deployment.ready
    asking = asyncio.create_task(stage.gateway.tokenize("sleeper", "Hi"))
    await stage.advance(1)
    await stage.converge()
    assert await asking == (72, 105)
    await stage.advance(3)
    assert not deployment.ready
