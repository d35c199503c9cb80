"""Replies that exist only for Xinference's clients: its shapes, filled from xinf's own facts.

A figure that xinf does not measure, such as a CPU's load, is null.
"""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from xinf.protocol.management import (
    DeviceDescription,
    EngineOffer,
    ModelState,
    ReplicaDescription,
    Reply,
    Stage,
    WorkerDescription,
)

Status = Literal["CREATING", "LOADING", "READY", "TERMINATING", "ERROR"]

STATUS_OF_MODEL: dict[ModelState, Status] = {
    "launching": "CREATING",
    "ready": "READY",
    "degraded": "READY",
    "sleeping": "READY",  # a request wakes it
    "waking": "LOADING",
    "recovering": "LOADING",
    "failed": "ERROR",
}
_STATUS_OF_REPLICA: dict[Stage, Status] = {
    "pending": "CREATING",
    "downloading": "CREATING",
    "loading": "LOADING",
    "ready": "READY",
    "draining": "TERMINATING",
    "failed": "ERROR",
}


class ReplicaInfo(Reply):
    replica_id: int
    replica_model_uid: str
    worker_address: str
    status: Status
    error_message: str | None = None
    replica_uid: str | None = None

    @classmethod
    def of(cls, number: int, replica: ReplicaDescription) -> Self:
        return cls(
            replica_id=number,
            replica_model_uid=replica.id,
            worker_address=replica.worker,
            status=_STATUS_OF_REPLICA[replica.stage],
            replica_uid=replica.replica_uid,
        )


class InstanceInfo(Reply):
    """An entry of `GET /v1/models/instances`."""

    model_name: str
    model_uid: str
    model_version: None = None
    model_ability: list[str]
    replica: int
    n_worker: int
    status: Status
    instance_created_ts: int
    replica_statuses: list[ReplicaInfo]


class Variant(Reply):
    """An entry of an engine's list in `GET /v1/engines/{name}`."""

    model_name: str
    model_format: str
    model_size_in_billions: int | str | None
    quantizations: list[str]


def by_engine(model_name: str, offers: Iterable[EngineOffer]) -> dict[str, list[Variant] | str]:
    """For each engine, the variants that it can run, or else why it can run none."""
    runnable: dict[str, dict[tuple[str, int | str | None], list[str]]] = {}
    problems: dict[str, list[str]] = {}
    for offer in offers:
        variants = runnable.setdefault(offer.model_engine, {})
        if offer.problem is None:
            variant = offer.model_format, offer.model_size_in_billions
            variants.setdefault(variant, []).append(offer.quantization)
        else:
            problems.setdefault(offer.model_engine, []).append(offer.problem)
    return {
        engine: [
            Variant(
                model_name=model_name,
                model_format=model_format,
                model_size_in_billions=size,
                quantizations=quantizations,
            )
            for (model_format, size), quantizations in variants.items()
        ]
        or "; ".join(dict.fromkeys(problems[engine]))
        for engine, variants in runnable.items()
    }


class CpuStatus(Reply):
    usage: None = None
    total: None = None
    memory_total: int
    memory_available: int
    memory_used: int


class GpuStatus(Reply):
    name: str
    mem_total: int
    mem_free: int
    mem_used: int
    mem_usage: float
    gpu_util: None = None


class WorkerStatus(Reply):
    status: dict[str, CpuStatus | GpuStatus]

    @classmethod
    def of(cls, worker: WorkerDescription) -> Self:
        return cls(status=dict(map(_device_status, worker.devices)))


class ClusterStatus(Reply):
    """`GET /status`."""

    uptime: int  # in seconds
    workers: dict[str, WorkerStatus]


class Node(Reply):
    """An entry of `GET /v1/cluster/info`."""

    node_type: Literal["Supervisor", "Worker"]
    ip_address: str
    gpu_count: int = 0
    gpu_vram_total: int | str = 0  # as in "81559MiB"

    @classmethod
    def of(cls, worker: WorkerDescription) -> Self:
        gpus = gpus_of(worker)
        total = sum(gpu.total_bytes for gpu in gpus)
        return cls(
            node_type="Worker",
            ip_address=worker.address,
            gpu_count=len(gpus),
            gpu_vram_total=total and f"{total // 2**20}MiB",
        )


class DetailedNode(Node):
    """The same with `?detailed=true`, where every size is in bytes."""

    gpu_vram_available: int = 0
    gpu_utilization: None = None
    cpu_count: None = None
    cpu_available: None = None
    mem_total: int
    mem_available: int
    mem_used: int

    @classmethod
    def of(cls, worker: WorkerDescription) -> Self:
        gpus = gpus_of(worker)
        cpu = next(device for device in worker.devices if device.kind == "cpu")
        return cls(
            node_type="Worker",
            ip_address=worker.address,
            gpu_count=len(gpus),
            gpu_vram_total=sum(gpu.total_bytes for gpu in gpus),
            gpu_vram_available=sum(gpu.free_bytes for gpu in gpus),
            mem_total=cpu.total_bytes,
            mem_available=cpu.free_bytes,
            mem_used=cpu.total_bytes - cpu.free_bytes,
        )


class Version(Reply):
    version: str  # xinf's own
    revision: None = Field(None, serialization_alias="full-revisionid")


def gpus_of(worker: WorkerDescription) -> list[DeviceDescription]:
    return [device for device in worker.devices if device.kind != "cpu"]


def _device_status(device: DeviceDescription) -> tuple[str, CpuStatus | GpuStatus]:
    total, free = device.total_bytes, device.free_bytes
    if device.kind == "cpu":
        return "cpu", CpuStatus(memory_total=total, memory_available=free, memory_used=total - free)
    return f"gpu-{device.index}", GpuStatus(
        name=device.name,
        mem_total=total,
        mem_free=free,
        mem_used=total - free,
        mem_usage=(total - free) / max(total, 1),
    )
