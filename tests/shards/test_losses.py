"""Which stage the requests of a lost replica are told about. The workers are simulated."""

from dataclasses import replace

import pytest

from tests.cluster.simulated import worker
from xinf.cluster.gateway import Gateway
from xinf.cluster.stages import NEXT_STAGE_LOST
from xinf.engine.request import SamplingParams
from xinf.errors import LaunchError, UnavailableError
from xinf.model.llm.generation import GenerationRequest

pytestmark = pytest.mark.anyio

CUT_OFF = {"stage": "failed", "error": LaunchError("No link.", code=NEXT_STAGE_LOST)}
KILLED = {"stage": "failed", "error": LaunchError("Killed.")}


async def three_stages(simulate):
    sim = simulate(*(workers := [worker(f"{host}:1", 24) for host in "abc"]))
    await sim.launch("m", 30, shards=3)
    await sim.converge()
    return sim, workers


@pytest.mark.parametrize(
    ("changes", "facts"),
    [
        ([CUT_OFF, {}, {}], ["Stage 2 of 3", "b:1", "No link."]),
        ([CUT_OFF, CUT_OFF, {}], ["Stage 3 of 3", "c:1", "No link."]),
        ([CUT_OFF, KILLED, {}], ["Stage 2 of 3", "b:1", "Killed."]),
        ([{}, {"stage": "draining"}, {}], ["Stage 2 of 3", "b:1 is shutting down"]),
        ([{}, {}, None], ["Stage 3 of 3", "c:1 is shutting down"]),
    ],
)
async def test_the_stage_at_fault_is_named(simulate, changes, facts):
    sim, workers = await three_stages(simulate)
    told = []
    sim.supervisor.controller.on_replica_lost.append(lambda _, error: told.append(error.message))
    for each, change in zip(workers, changes, strict=True):
        replica_id, status = each.replicas.popitem()
        if change is not None:
            each.replicas[replica_id] = replace(status, **change)
        await sim.supervisor.report(each.report())
    sim.supervisor.controller.step()
    [message] = told
    assert [fact for fact in facts if fact not in message] == []


async def test_a_first_stage_is_named_before_its_worker_has_reported_it(simulate):
    class Dead:
        async def submit(self, *_):
            pass

        abort = submit

        async def poll(self, *_):
            raise UnavailableError("It has crashed.")

    sim, _ = await three_stages(simulate)
    gateway = Gateway(sim.supervisor, None, lambda *_: Dead())
    request = GenerationRequest("r", ("Hi",), SamplingParams())
    with pytest.raises(UnavailableError, match=r"Stage 1 of 3 .* a:1, is lost. It has crashed"):
        await anext(await gateway.generate("m", request, None, await gateway.choose_replica("m")))
