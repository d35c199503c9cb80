"""The supervisor's knowledge, in the words of the API."""

from collections.abc import Collection

from xinf.cluster.deployment import Deployment
from xinf.cluster.fleet import Placed
from xinf.cluster.placement import Room
from xinf.cluster.reconcile import Decision
from xinf.cluster.state import ReplicaStatus, WorkerReport
from xinf.protocol.management import (
    DeviceDescription,
    LaunchPlan,
    LaunchProgress,
    ModelDescription,
    PlannedReplica,
    ReplicaDescription,
    WorkerDescription,
)

_DOWNLOAD_SHARE = 0.8  # of a launch's progress
_ON_THE_WAY = ("pending", "downloading", "loading")


def describe_model(deployment: Deployment) -> ModelDescription:
    launch, spec, info = deployment.launch, deployment.launch.spec, deployment.info
    assert info is not None
    ready = [placed.status for placed in deployment.ready]
    info = ready[0].info or info if ready else info
    return ModelDescription(
        id=launch.uid,
        created=launch.created,
        model_name=spec.name,
        model_family=spec.family,
        model_ability=list(info.abilities),
        model_lang=list(spec.languages),
        model_engine=launch.backend.name,
        model_format=spec.format,
        model_size_in_billions=spec.size_in_billions,
        quantization=spec.quantization,
        context_length=info.context_length,
        replica=deployment.replica_count,
        address=ready[0].address if ready else "",
        accelerators=[str(i) for i in sorted({i for r in ready for i in r.assignment.gpus})],
        device=info.device,
        engine_summary=info.summary,
        state=deployment.state,
        error=deployment.problem,
        restarts=deployment.restarts.total,
        idle_timeout=launch.idle_timeout,
        replicas=list(map(_describe_replica, deployment.replicas)),
    )


def describe_progress(deployment: Deployment) -> LaunchProgress:
    """That of its slowest replica."""
    replicas = list(map(_describe_replica, deployment.replicas))
    if deployment.state == "failed":
        return LaunchProgress(stage="failed", error=deployment.problem, replicas=replicas)
    if deployment.state in ("ready", "sleeping"):
        return LaunchProgress(stage="ready", progress=1.0, replicas=replicas)
    coming = [p.status for p in deployment.replicas if p.status.stage in _ON_THE_WAY]
    if not coming:
        return LaunchProgress(replicas=replicas)
    slowest = min(coming, key=_progress)
    return LaunchProgress(
        stage=slowest.stage,
        progress=_progress(slowest),
        bytes_done=slowest.bytes_done,
        bytes_total=slowest.bytes_total,
        replicas=replicas,
    )


def describe_plan(uid: str, decision: Decision) -> LaunchPlan:
    replicas = [
        PlannedReplica(
            worker=spot.worker,
            gpus=list(spot.gpus),
            reserved_bytes=spot.reserved_bytes,
            kv_bytes=spot.kv_bytes,
        )
        for spot in (*decision.now, *decision.later)
    ]
    evicts = [victim.launch.uid for victim in decision.victims]
    return LaunchPlan(model_uid=uid, replicas=replicas, evicts=evicts)


def describe_workers(reports: Collection[WorkerReport]) -> list[WorkerDescription]:
    room = Room(reports)
    return [
        WorkerDescription(
            address=report.address,
            host=report.host,
            devices=[
                DeviceDescription(
                    kind=device.kind,
                    index=device.index,
                    name=device.name,
                    total_bytes=device.total_bytes,
                    free_bytes=device.free_bytes,
                    available_bytes=max(room.available(report.address, device), 0),
                )
                for device in report.devices
            ],
            replicas=[_describe_replica(Placed(report.address, r)) for r in report.replicas],
        )
        for report in sorted(reports, key=lambda report: report.address)
    ]


def _describe_replica(placed: Placed) -> ReplicaDescription:
    replica, assignment = placed.status, placed.status.assignment
    return ReplicaDescription(
        id=replica.id,
        model_uid=assignment.launch.uid,
        worker=placed.worker,
        gpus=list(assignment.gpus),
        reserved_bytes=assignment.reserved_bytes,
        kv_bytes=assignment.kv_bytes,
        stage=replica.stage,
        pid=replica.pid,
        used_bytes=replica.used_bytes,
    )


def _progress(replica: ReplicaStatus) -> float:
    if replica.stage == "loading":
        return _DOWNLOAD_SHARE
    return _DOWNLOAD_SHARE * replica.bytes_done / max(replica.bytes_total, 1)
