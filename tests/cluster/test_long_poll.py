"""Both ends of the long poll, joined by a wire that can fail."""

import asyncio

import pytest

from xinf.cluster.link import MAX_UNREAD, Generation, ReplicaLink
from xinf.cluster.outbox import Batch, Outbox
from xinf.engine.request import SamplingParams
from xinf.errors import UnavailableError, XinfError
from xinf.model.llm.deltas import Delta, ScoredToken, Scores, Text
from xinf.model.llm.generation import Ending, GenerationRequest
from xinf.model.tasks import Task

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Wire:
    """Stands where a replica would, and loses as many replies as it is told to."""

    def __init__(self, replies_to_lose=0):
        self.aborted = asyncio.Queue()
        self.outbox = Outbox(self.aborted.put_nowait)
        self.replies_to_lose = replies_to_lose

    async def submit(self, caller, request):
        self.outbox.open(request.id)

    async def abort(self, request_id):
        self.aborted.put_nowait(request_id)

    async def poll(self, caller, cursor):
        batch = await self.outbox.poll(cursor)
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            raise UnavailableError("The reply was lost.")
        return batch


def said(text):
    return [Delta(0, Text(text))]


async def start(link, request_id):
    generation = Generation(GenerationRequest(request_id, ("Hi",), SamplingParams()))
    await link.admit(generation)
    return generation


async def test_a_lost_reply_loses_no_text_and_repeats_none():
    wire = Wire(replies_to_lose=1)
    generation = await start(ReplicaLink(wire), "a")
    wire.outbox.write("a", said("one"))
    assert await anext(generation) == said("one")
    wire.outbox.write("a", said(" two"))
    wire.outbox.end("a", Ending("stop"))
    assert [deltas async for deltas in generation] == [said(" two")]
    assert generation.ending.reason == "stop"


async def test_a_replica_that_stays_unreachable_fails_its_requests():
    wire = Wire(replies_to_lose=2)
    generation = await start(ReplicaLink(wire), "a")
    wire.outbox.write("a", said("one"))
    with pytest.raises(UnavailableError):
        await anext(generation)


@pytest.mark.parametrize(
    "flood",
    [Text("x" * MAX_UNREAD), Scores((ScoredToken(b"x", 0, ((b"y", 0),) * 1023),) * 1024)],
    ids=["text", "scores"],
)
async def test_a_client_that_never_reads_is_dropped_and_its_neighbour_is_not(flood):
    wire = Wire()
    link = ReplicaLink(wire)
    stalled, reading = await start(link, "stalled"), await start(link, "reading")
    for _ in range(3):
        wire.outbox.write("stalled", [Delta(0, flood)])
        wire.outbox.write("reading", said("y"))
        assert await anext(reading) == said("y")
    assert await wire.aborted.get() == "stalled"
    await anext(stalled)
    with pytest.raises(XinfError, match="behind"):
        await anext(stalled)


async def test_text_gathers_between_batches_but_first_text_and_endings_do_not_wait(monkeypatch):
    monkeypatch.setattr("xinf.cluster.outbox.PACE_SECONDS", 3600)
    monkeypatch.setattr("xinf.cluster.outbox.POLL_SECONDS", 3600)
    outbox = Outbox(abort=None)
    outbox.open("a")
    outbox.write("a", said("one"))
    assert (await outbox.poll(0)).deltas == {"a": said("one")}

    polling = asyncio.create_task(outbox.poll(1))
    outbox.write("a", said(" two"))
    await asyncio.sleep(0)
    assert not polling.done()
    outbox.open("b")
    outbox.write("b", said("first"))
    assert (await polling).deltas == {"a": said(" two"), "b": said("first")}

    outbox.end("a", Ending("stop"))
    assert "a" in (await outbox.poll(2)).endings


async def test_requests_end_when_their_caller_stops_polling():
    aborted = asyncio.Queue()
    outbox = Outbox(aborted.put_nowait, lease_seconds=0.01)
    outbox.open("a")
    outbox.write("a", said("never collected"))
    assert await aborted.get() == "a"
    batch = await outbox.poll(0)
    assert (batch.deltas, batch.endings["a"].reason) == ({}, "error")


async def test_a_task_that_is_aborted_before_it_is_sent_ends():
    generation = Generation(Task())
    aborting = asyncio.create_task(generation.abort())
    async with asyncio.timeout(60):
        await ReplicaLink(Wire()).admit(generation)
    await aborting
    assert (await generation.wait()).reason == "abort"


@pytest.mark.parametrize("next_event", ["loss", "text"])
async def test_a_failed_admission_leaves_the_request_to_its_caller_alone(next_event):
    """The caller offers it elsewhere. Moving it too, or keeping its text, would double the text."""
    moved = []

    async def move(generation):
        moved.append(generation)

    class Dying(Wire):
        async def submit(self, caller, request):
            loop = asyncio.get_running_loop()  # what it calls comes before `admit` resumes
            if next_event == "loss":
                loop.call_soon(link.fail, UnavailableError("The replica is lost."))
            else:
                loop.call_soon(link._deliver, Batch(1, {request.id: said("one")}, {}))
            raise UnavailableError("The replica has crashed.")

    link = ReplicaLink(Dying())
    generation = Generation(GenerationRequest("a", ("Hi",), SamplingParams()), move=move)
    with pytest.raises(UnavailableError):
        await link.admit(generation)

    wire = Wire()
    await ReplicaLink(wire).admit(generation)
    wire.outbox.write(generation.request.id, said("one"))
    wire.outbox.end(generation.request.id, Ending("stop"))
    assert [delta async for deltas in generation for delta in deltas] == said("one")
    assert (moved, link.load) == ([], 0)
