"""Which engine gets a launch, and where that lets it go."""

from dataclasses import replace

import pytest

from benchmarks.simulation import GIB, TIMING, SimulatedWorker
from tests.cluster.simulated import ABSENT, worker
from xinf.cluster.state import Device
from xinf.errors import InvalidRequestError
from xinf.model.backends import Installation
from xinf.model.survey import Survey
from xinf.protocol.management import LaunchRequest

pytestmark = pytest.mark.anyio


class Host(SimulatedWorker):
    """It has a CPU as well, and finds its models in `format`."""

    format = "pytorch"

    def report(self):
        report = super().report()
        return replace(report, devices=(Device("cpu", 0, "", 64 * GIB, 64 * GIB), *report.devices))

    async def survey(self, spec):
        return replace(await super().survey(spec), format=self.format)


async def plan(simulate, gpus=(24,), wide=True, format="pytorch", **fields):
    host = worker("a:1", *gpus, wide=wide, kind=Host)
    host.format = format
    sim = simulate(host)
    await sim.advance(0.25)
    return await sim.supervisor.dry_run(LaunchRequest(model_name="sim/2", **fields))


@pytest.mark.parametrize(
    ("case", "engine", "gpus", "reason"),
    [
        ({}, "Wide", [0], "pytorch format on a GPU"),
        ({"gpus": ()}, "Transformers", [], "pytorch format on a CPU"),
        ({"n_gpu": 0}, "Transformers", [], "on a CPU"),
        ({"n_gpu": None}, "Transformers", [], "on a CPU"),
        ({"wide": False}, "Transformers", [0], "Not Wide: it is not installed: run `get it`."),
        ({"gpus": (), "format": "awq"}, "Wide", [], "Not Transformers: to read awq it needs"),
        ({"gpus": (), "wide_only": 1}, "Wide", [], "Not Transformers: wide_only: unknown"),
        ({"format": "ggufv2"}, "Narrow", [], "cannot use the GPUs: this build runs on cpu"),
        ({"gpus": (24, 24), "n_gpu": 2}, "Wide", [0, 1], "on a GPU"),
        ({"wide": False, "gpus": (24, 24), "n_gpu": 2}, "Transformers", [0, 1], "on a GPU"),
        ({"model_engine": "tRANSFORMERS"}, "Transformers", [0], "asked for Transformers"),
    ],
    ids=str,
)
async def test_the_best_usable_engine_is_chosen_and_says_why(simulate, case, engine, gpus, reason):
    planned = await plan(simulate, **case)
    assert (planned.model_engine, planned.replicas[0].gpus) == (engine, gpus)
    assert planned.model_format == case.get("format", "pytorch")
    assert reason in planned.engine_reason


@pytest.mark.parametrize(
    ("case", "param", "facts"),
    [
        (
            {"wide": False, "format": "awq"},
            "model_engine",
            ["Wide: it is not installed: run", "Transformers: to read awq", "Narrow: it reads"],
        ),
        ({"wide": False, "model_engine": "wide"}, "model_engine", ["Wide cannot run", "get it"]),
        ({"format": "ggufv2", "n_gpu": 1}, "model_engine", ["runs on cpu, not on cuda"]),
        ({"wide": False, "wide_only": 1}, "wide_only", ["unknown engine option"]),
        ({"wide": False, "gpus": (24,) * 17, "n_gpu": 17}, "n_gpu", ["at most 16"]),
        ({"model_engine": "Transformers", "n_worker": 2}, "n_worker", ["or use Wide"]),
        ({"format": "awq", "model_format": "gptq"}, "model_format", ["awq format, not gptq"]),
        ({"model_format": "gptq"}, "model_format", ["pytorch format, not gptq"]),
    ],
    ids=str,
)
async def test_a_refusal_says_what_to_change_or_to_install(simulate, case, param, facts):
    with pytest.raises(InvalidRequestError) as raised:
        await plan(simulate, **case)
    assert raised.value.param == param
    assert [fact for fact in facts if fact not in raised.value.message] == []


async def test_a_config_that_makes_no_sense_fails_the_launch(simulate):
    async def survey(spec):
        return Survey({"rope_scaling": "yes"}, 0)

    sim = simulate(host := worker("a:1", 24))
    host.survey = survey
    await sim.launch("m", 2)
    await sim.advance(1)
    assert "Cannot work out the needs of sim/2" in (await sim.supervisor.progress("m")).error


async def test_an_engine_installed_since_the_last_report_is_found(simulate):
    sim = simulate(host := worker("a:1", 24, wide=False))
    await sim.advance(0.25)
    host.engines["Wide"] = Installation()
    request = LaunchRequest(model_name="sim/2", model_engine="Wide")
    assert (await sim.supervisor.dry_run(request)).model_engine == "Wide"


async def test_replicas_go_only_where_their_engine_is_and_wait_for_it(simulate):
    sim = simulate(bare := worker("a:1", 80, wide=False), equipped := worker("b:1", 24))
    await sim.launch("m", 2, replica=2)
    await sim.converge()
    assert (len(bare.started), len(equipped.started)) == (0, 2)
    equipped.is_reachable = False
    await sim.advance(TIMING.worker_timeout + 1)
    model = await sim.supervisor.describe("m")
    assert (model.model_engine, bare.started) == ("Wide", [])
    assert "On a:1, it is not installed" in model.error
    bare.engines["Wide"] = Installation()
    await sim.converge()


async def test_a_restart_keeps_the_engine_though_a_better_one_has_come(simulate):
    sim = simulate(host := worker("a:1", 24, wide=False))
    await sim.launch("m", 2, envs={"OMP_NUM_THREADS": 3}, request_limits=5)
    await sim.converge()
    before = await sim.supervisor.describe("m")
    host.engines["Wide"] = Installation()
    sim.start_supervisor()
    await sim.converge()
    assert await sim.supervisor.describe("m") == before
    host.crash(*host.replicas)
    await sim.converge()
    launches = [(each.launch.backend.name, each.launch.envs) for each in host.started]
    assert launches == [("Transformers", {"OMP_NUM_THREADS": "3"})] * 2


async def test_a_running_replica_is_adopted_though_its_engine_has_been_removed(simulate):
    sim = simulate(host := worker("a:1", 24))
    await sim.launch("m", 2)
    await sim.converge()
    host.engines["Wide"] = ABSENT
    sim.start_supervisor()
    await sim.converge()
    assert [each.launch.backend.name for each in host.started] == ["Wide"]


async def test_a_familys_variants_are_listed_with_each_engines_verdict(simulate):
    sim = simulate(worker("a:1", 24, wide=False, kind=Host))
    await sim.advance(0.25)
    offers = await sim.supervisor.engines_for("GPT-2")
    assert {
        each.model_engine: each.problem for each in offers if each.model_format == "pytorch"
    } == {
        "Transformers": None,
        "Wide": "it is not installed: run `get it`",
        "Narrow": "it reads ggufv2, not pytorch",
    }
