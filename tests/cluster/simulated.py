"""Made-up engines on simulated workers, for the policies that need more than the built-in one."""

import pytest

from benchmarks.simulation import SimulatedWorker, Simulation
from xinf.cluster.store import Store
from xinf.model import backends
from xinf.model.backends import BUILT_IN, Installation
from xinf.model.llm.transformers.backend import TransformersBackend

ABSENT = Installation(problem="it is not installed: run `get it`")


class Wide(TransformersBackend):
    """Like vLLM: the best on GPUs, of which it can use many, and a last resort on a CPU."""

    name = "Wide"
    priority, cpu_priority = 10, -10
    max_gpus = max_workers = 4

    def __init__(self, options):
        super().__init__({name: options[name] for name in options if name != "wide_only"})


class Narrow(TransformersBackend):
    """Like llama.cpp: it reads only a format of its own."""

    name = "Narrow"
    priority = cpu_priority = 5

    @classmethod
    def why_not(cls, spec, device_kind, here):
        return None


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Makes a cluster whose only engines are those two and the built-in one."""
    backends.all_backends()
    engines = {each.name.lower(): each for each in (TransformersBackend, Wide, Narrow)}
    monkeypatch.setattr(backends, "_registered", engines)
    backends.all_backends.cache_clear()
    with Store(tmp_path / "state.db") as store:
        yield lambda *workers: Simulation(store, workers)
    backends.all_backends.cache_clear()


def worker(address, *gpu_gib, wide=True, kind=SimulatedWorker):
    made = kind(address, gpu_gib)
    made.engines = {
        BUILT_IN: Installation(),
        "Wide": Installation(formats=("pytorch", "awq")) if wide else ABSENT,
        "Narrow": Installation(formats=("ggufv2",), device_kinds=("cpu",)),
    }
    return made
