"""The supervisor's knowledge, in the words of the API."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from xinf.cluster.choice import why_not
from xinf.cluster.deployment import Deployment
from xinf.cluster.fleet import Placed
from xinf.cluster.placement import Room
from xinf.cluster.reconcile import Decision
from xinf.cluster.roster import Roster
from xinf.cluster.state import Launch, ReplicaStatus, WorkerReport
from xinf.model.backends import backends_for
from xinf.model.blocks import Shard
from xinf.model.family import Family
from xinf.model.spec import HubRepo, ModelSpec
from xinf.protocol.management import (
    DeviceDescription,
    EngineDescription,
    EngineOffer,
    FamilySummary,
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
    assert launch.choice is not None
    ready = [placed.status for placed in deployment.ready]
    info = ready[0].info or info if ready else info
    is_llm = launch.backend.kind == "LLM"
    return ModelDescription(
        id=launch.uid,
        created=launch.created,
        model_type=launch.backend.kind,
        model_name=spec.name,
        model_family=spec.family,
        model_ability=list(info.abilities),
        model_lang=list(spec.languages),
        model_engine=launch.backend.name,
        model_format=spec.format,
        model_size_in_billions=spec.size_in_billions,
        quantization=spec.quantization,
        context_length=info.context_length,
        dimensions=info.dimensions,
        max_tokens=None if is_llm else info.context_length,
        language=None if is_llm else list(spec.languages),
        replica=deployment.replica_count,
        n_worker=launch.constraints.n_worker,
        shards=launch.constraints.n_worker if launch.constraints.is_sharded else 1,
        request_limits=launch.request_limits,
        address=ready[0].address if ready else "",
        accelerators=[str(i) for i in sorted({i for r in ready for i in r.assignment.gpus})],
        device=info.device,
        engine_reason=launch.choice.reason,
        engine_summary=info.summary,
        fingerprint=info.fingerprint,
        state=deployment.state,
        error=deployment.problem,
        restarts=deployment.restarts.total,
        idle_timeout=launch.idle_timeout,
        replicas=list(map(_describe_replica, deployment.replicas)),
        adapters=dict(launch.adapters),
    )


def describe_adapter(deployment: Deployment, name: str) -> ModelDescription:
    base = describe_model(deployment)
    own = {"id": f"{base.id}:{name}", "parent": base.id, "adapters": {name: base.adapters[name]}}
    fingerprint = base.fingerprint + deployment.adapter_marks.get(name, "")
    return base.model_copy(update=own | {"fingerprint": fingerprint})


def describe_progress(deployment: Deployment) -> LaunchProgress:
    progress = _describe_stage(deployment)
    if (choice := deployment.launch.choice) is None:
        return progress
    engine = {"model_engine": choice.backend.name, "engine_reason": choice.reason}
    return progress.model_copy(update=engine)


def _describe_stage(deployment: Deployment) -> LaunchProgress:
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


def describe_plan(
    launch: Launch, decision: Decision, reports: Collection[WorkerReport]
) -> LaunchPlan:
    assert launch.choice is not None
    replicas = [
        PlannedReplica(
            worker=part.worker,
            gpus=list(part.gpus),
            reserved_bytes=part.reserved_bytes,
            kv_bytes=part.kv_bytes,
            rank=rank,
            layers=_layers(part.shard),
        )
        for spot in (*decision.now, *decision.later)
        for rank, part in enumerate(spot.parts)
    ]
    return LaunchPlan(
        model_uid=launch.uid,
        model_engine=launch.backend.name,
        engine_reason=launch.choice.reason,
        model_format=launch.spec.format,
        replicas=replicas,
        evicts=[victim.launch.uid for victim in decision.victims],
        engines=_offers(launch.spec, launch.spec.size_in_billions, Roster(reports)),
    )


def describe_family(family: Family, is_builtin: bool) -> FamilySummary:
    sizes = {float(str(v.size).replace("_", ".")) for v in family.variants if v.size is not None}
    return FamilySummary(
        model_name=family.model_name,
        model_type=family.kind,
        model_description=family.model_description,
        model_ability=[each for each in family.model_ability if each in family.served_abilities],
        sizes_in_billions=sorted(sizes),
        formats=list(dict.fromkeys(variant.format for variant in family.variants)),
        is_builtin=is_builtin,
    )


def describe_offers(family: Family, reports: Collection[WorkerReport]) -> list[EngineOffer]:
    roster, name, offers = Roster(reports), family.model_name, []
    variants = dict.fromkeys((v.format, v.size, v.quantization) for v in family.variants)
    if family.kind == "LLM":  # whose plain weights can also be rounded as they load
        plain = [size for kind, size, how in variants if (kind, how) == ("pytorch", "none")]
        variants |= dict.fromkeys(("pytorch", size, "int8") for size in plain)
    for model_format, size, quantization in variants:
        spec = ModelSpec(
            name, HubRepo(name), model_format, quantization, kind=family.kind, family=name
        )
        offers += _offers(spec, size, roster)
    return offers


def _offers(spec: ModelSpec, size: int | str | None, roster: Roster) -> list[EngineOffer]:
    return [
        EngineOffer(
            model_engine=backend.name,
            model_format=spec.format,
            model_size_in_billions=size,
            quantization=spec.quantization,
            problem=why_not(backend, spec, roster),
        )
        for backend in backends_for(spec.kind)
    ]


def describe_workers(
    reports: Collection[WorkerReport], models: Iterable[ModelDescription]
) -> list[WorkerDescription]:
    room = Room(reports)
    hosted: defaultdict[str, dict[str, ModelDescription]] = defaultdict(dict)
    for model in models:
        for replica in model.replicas:
            hosted[replica.worker][model.id] = model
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
            engines=[
                EngineDescription(
                    name=name,
                    version=engine.version,
                    problem=engine.problem,
                    device_kinds=list(engine.device_kinds),
                    formats=list(engine.formats),
                )
                for name, engine in report.engines.items()
            ],
            replicas=[_describe_replica(Placed(report.address, r)) for r in report.replicas],
            models=hosted[report.address],
        )
        for report in sorted(reports, key=lambda report: report.address)
    ]


def _describe_replica(placed: Placed) -> ReplicaDescription:
    replica, assignment = placed.status, placed.status.assignment
    pin = None if assignment.pin is None else assignment.launch.pins[assignment.pin]
    return ReplicaDescription(
        id=replica.id,
        model_uid=assignment.launch.uid,
        replica_uid=pin.label if pin else None,
        rank=assignment.rank,
        layers=_layers(assignment.shard),
        worker=placed.worker,
        gpus=list(assignment.gpus),
        reserved_bytes=assignment.reserved_bytes,
        kv_bytes=assignment.kv_bytes,
        stage=replica.stage,
        pid=replica.pid,
        used_bytes=replica.used_bytes,
    )


def _layers(shard: Shard | None) -> list[int] | None:
    return None if shard is None else [shard.start, shard.end]


def _progress(replica: ReplicaStatus) -> float:
    if replica.stage == "loading":
        return _DOWNLOAD_SHARE
    return _DOWNLOAD_SHARE * replica.bytes_done / max(replica.bytes_total, 1)
