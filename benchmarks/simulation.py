"""The real supervisor and store, on a clock and workers that are make-believe."""

import asyncio
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from xinf.cluster.state import Assignment, Device, ReplicaStatus, WorkerReport
from xinf.cluster.store import Store
from xinf.cluster.supervisor import Supervisor
from xinf.cluster.timing import Timing
from xinf.errors import LaunchError
from xinf.model.backends import BUILT_IN, Installation
from xinf.model.info import ModelInfo
from xinf.model.spec import ModelSpec
from xinf.model.survey import Survey
from xinf.protocol.management import LaunchRequest

GIB = 2**30
TIMING = Timing(worker_timeout=15, request_wait=60, min_residence=10, eviction_drain=600)

_INFO = ModelInfo(("generate",), context_length=2048, device="cuda", summary="simulated")
_CONFIG = {  # whose context takes 1 GiB of KV cache
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_size": 4096,
    "max_position_embeddings": 2048,
    "dtype": "bfloat16",
}


class SimulatedWorker:
    """A model named `sim/N` takes N GiB once loaded, and from 1 to 4 GiB of KV cache."""

    def __init__(self, address: str, gpu_gib: Sequence[int]) -> None:
        self.address = address
        self.replicas: dict[str, ReplicaStatus] = {}
        self.started: list[Assignment] = []
        self.busy: set[str] = set()  # the uids whose replicas are slow to drain
        self.broken: set[str] = set()  # the uids that fail to load
        self.is_reachable = True
        self.engines = {BUILT_IN: Installation()}
        self._gpu_gib = gpu_gib
        self._incarnation = uuid4().hex
        self._version = 0

    async def start_replica(self, assignment: Assignment) -> WorkerReport:
        await self._be_reached()
        self.started.append(assignment)
        self.replicas[assignment.replica_id] = ReplicaStatus(assignment, "loading")
        return self.report()

    async def stop_replica(self, replica_id: str, drain_seconds: float) -> WorkerReport:
        await self._be_reached()
        if (replica := self.replicas.pop(replica_id, None)) and drain_seconds:
            self.replicas[replica_id] = replace(replica, stage="draining")
        return self.report()

    async def survey(self, spec: ModelSpec) -> Survey:
        await self._be_reached()
        gib = int(spec.name.removeprefix("sim/")) - 1  # the engine counts 1 for the process
        return Survey(_CONFIG, gib * GIB)

    async def refresh(self) -> WorkerReport:
        await self._be_reached()
        return self.report()

    async def free_port(self) -> int:
        await self._be_reached()
        return 20_000 + len(self.started)

    async def logs(self, launch_id: str, lines: int) -> str:
        return ""

    def work(self) -> None:
        """Finish every load, and every drain that nothing holds up."""
        for replica in list(self.replicas.values()):
            uid, size = replica.assignment.launch.uid, replica.assignment.reserved_bytes
            if replica.stage == "loading" and uid in self.broken:
                self.crash(replica.id)
            elif replica.stage == "loading":
                self.replicas[replica.id] = replace(
                    replica, stage="ready", address=self.address, info=_INFO, used_bytes=size
                )
            elif replica.stage == "draining" and uid not in self.busy:
                del self.replicas[replica.id]

    def crash(self, replica_id: str) -> None:
        error = LaunchError("A simulated crash.")
        assignment = self.replicas[replica_id].assignment
        self.replicas[replica_id] = ReplicaStatus(assignment, "failed", error=error)

    def report(self) -> WorkerReport:
        free = [gib * GIB for gib in self._gpu_gib]
        for replica in self.replicas.values():
            free[replica.assignment.gpus[0]] -= replica.used_bytes
        devices = tuple(
            Device("cuda", index, "simulated", gib * GIB, free[index])
            for index, gib in enumerate(self._gpu_gib)
        )
        self._version += 1
        host, replicas = self.address.partition(":")[0], tuple(self.replicas.values())
        identity = self.address, self._incarnation, self._version, host
        return WorkerReport(*identity, devices, replicas, engines=dict(self.engines))

    async def _be_reached(self) -> None:
        if not self.is_reachable:
            await asyncio.Future()  # as with a frozen process, no answer ever comes


class Simulation:
    """Time passes only in `advance`, which runs the supervisor's loop by hand."""

    def __init__(self, store: Store, workers: Sequence[SimulatedWorker]) -> None:
        self.now = 0.0
        self.workers = {worker.address: worker for worker in workers}
        self._store = store
        self.start_supervisor()

    def start_supervisor(self) -> None:
        """It knows only what is in the store."""
        self.supervisor = Supervisor(
            self.workers.__getitem__, self._store, timing=TIMING, clock=lambda: self.now
        )

    async def launch(self, uid: str, weights_gib: int, **fields: Any) -> None:
        fields = {"max_num_seqs": 4} | fields
        request = LaunchRequest(model_name=f"sim/{weights_gib}", model_uid=uid, **fields)
        await self.supervisor.launch(request, wait_ready=False)

    async def advance(self, seconds: float, step: float = 0.25) -> None:
        for _ in range(round(seconds / step)):
            self.now += step
            for worker in self.workers.values():
                if worker.is_reachable:
                    worker.work()
                    await self.supervisor.report(worker.report())
            self.supervisor.controller.step()
            for _ in range(10):  # for the orders to arrive
                await asyncio.sleep(0)

    async def converge(self) -> None:
        """Run until every model has its replicas."""
        for _ in range(100):
            await self.advance(0.25)
            models = (await self.supervisor.status()).models
            if all(model.replicas_ready == model.replicas_wanted for model in models):
                return
        raise AssertionError("The cluster did not converge.")


async def large_cluster(store: Store, models: int = 200, replicas: int = 10) -> Simulation:
    """200 workers of eight GPUs, and 2,000 replicas of mixed sizes that have no place yet."""
    workers = [SimulatedWorker(f"10.0.0.{number}:9000", [80] * 8) for number in range(200)]
    simulation = Simulation(store, workers)
    for number in range(models):
        await simulation.launch(f"model-{number}", (2, 7, 14, 30)[number % 4], replica=replicas)
    return simulation


def seconds_to_reconcile() -> float:
    """From no worker known to every replica ready, with the reports and the store's writes."""

    async def measure(store: Store) -> float:
        simulation = await large_cluster(store)
        started = time.perf_counter()
        await simulation.converge()
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as home, Store(Path(home) / "state.db") as store:
        return asyncio.run(measure(store))


if __name__ == "__main__":
    print(f"{seconds_to_reconcile():.2f} s")
