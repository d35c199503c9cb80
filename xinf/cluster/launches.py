"""From a launch's body to what should run, and from that to what the model's files allow."""

import re
import time
from dataclasses import replace
from uuid import uuid4

from xinf.cluster.choice import candidates
from xinf.cluster.state import Constraints, Launch, Pin
from xinf.errors import InvalidRequestError
from xinf.model.kinds import KINDS
from xinf.model.memory import Architecture
from xinf.model.spec import GGUF, HubRepo, ModelSpec
from xinf.model.survey import Survey
from xinf.model.trust import check_variables
from xinf.protocol.management import LaunchRequest, ModelType, Placement, is_valid_uid

_CONTEXT_OPTIONS = frozenset({"context_length", "max_model_len", "n_ctx", "max_tokens"})


def from_request(request: LaunchRequest, spec: ModelSpec) -> Launch:
    """Refuses at once whatever can be refused without the model's files and the workers."""
    check_variables(request.envs)
    uid = request.model_uid or spec.name[:200]
    if not is_valid_uid(uid):
        uid = "-".join(re.findall(r"\w+", uid, re.ASCII))
        uid = uid if is_valid_uid(uid) else "model"
    launch = Launch(
        uuid4().hex,
        uid,
        spec,
        int(time.time()),
        request.model_engine,
        request.engine_options,
        envs=request.envs,
        idle_timeout=request.idle_timeout,
        request_limits=request.request_limits,
    )
    backends = candidates(launch)
    if isinstance(spec.source, HubRepo) and any(each.trust_remote_code for each in backends):
        launch = replace(launch, spec=replace(spec, source=replace(spec.source, with_code=True)))
    device = next((each.device for each in backends if each.device), None)
    if request.replica_config:
        pins = _pins(request, uid, device)
        # Replicas that a scale-up adds are like the first, but go anywhere.
        launch = replace(launch, constraints=Constraints(pins[0].constraints.n_gpu), pins=pins)
    else:
        constraints = _constraints(request, request.replica, device)
        launch = replace(launch, constraints=_spanning(constraints, request))
    candidates(launch)
    return launch


def as_surveyed(launch: Launch, files: Survey) -> Launch:
    """The files say what kind of model they hold, and in what format."""
    spec, options = replace(launch.spec, kind=_kind(launch.spec, files)), launch.options
    if files.format != "pytorch":
        if spec.family is None and spec.format not in ("pytorch", files.format):
            raise _other_format(spec, files)
        is_labelled = spec.family and spec.format == files.format != GGUF
        spec = replace(
            spec,
            source=files.pinned or spec.source,
            format=files.format,
            quantization=spec.quantization if is_labelled else files.quantization,
        )
    elif spec.format != "pytorch" and spec.family is None:
        raise _other_format(spec, files)
    if spec.context_length and _CONTEXT_OPTIONS.isdisjoint(options):
        own = Architecture.from_config(files.config).context_length
        if own is None or spec.context_length < own:
            options = {**options, "context_length": spec.context_length}
    return replace(launch, spec=spec, options=options)


def _kind(spec: ModelSpec, files: Survey) -> ModelType:
    likeliest = files.kinds[0]
    if spec.kind is None or spec.kind in files.kinds:
        return spec.kind or likeliest
    raise InvalidRequestError(
        f"model_type: by its files, {spec.name} is {KINDS[likeliest].noun}, and cannot run as "
        f"{KINDS[spec.kind].noun}. Give {likeliest}, not {spec.kind}.",
        param="model_type",
    )


def _other_format(spec: ModelSpec, files: Survey) -> InvalidRequestError:
    return InvalidRequestError(
        f"model_format: the files of {spec.name} are in the {files.format} format, not "
        f"{spec.format}. Leave it out.",
        param="model_format",
    )


def _spanning(constraints: Constraints, request: LaunchRequest) -> Constraints:
    if request.shards == 1:
        return replace(constraints, n_worker=request.n_worker)
    clashes = {
        "n_worker": request.n_worker not in (1, request.shards),
        "more than one GPU on each": (constraints.n_gpu or 0) > 1,
        "adapters": "adapters" in request.engine_options,
    }
    if name := next((name for name, does_clash in clashes.items() if does_clash), None):
        raise InvalidRequestError(
            f"shards: it puts a stage on each of {request.shards} workers, and cannot be combined "
            f"with {name}.",
            param="shards",
        )
    return replace(constraints, n_worker=request.shards, is_sharded=True)


def _pins(request: LaunchRequest, uid: str, device: str | None) -> tuple[Pin, ...]:
    entries = request.replica_config
    clashes = {
        "n_gpu": request.n_gpu != "auto",
        "gpu_idx": bool(request.gpu_idx),
        "worker_ip": request.worker_ip is not None,
        "n_worker": request.n_worker > 1,
        "shards": request.shards > 1,
        "replica": request.replica not in (1, len(entries)),
    }
    if name := next((name for name, does_clash in clashes.items() if does_clash), None):
        raise InvalidRequestError(
            f"replica_config: it places {len(entries)} replicas, each on one worker, and {name} "
            "says otherwise. Give only one of them.",
            param="replica_config",
        )
    pins = tuple(
        Pin(entry.replica_uid or f"{uid}-{index}", _constraints(entry.devices[0], 1, device))
        for index, entry in enumerate(entries)
    )
    if len({pin.label for pin in pins}) < len(pins):
        raise InvalidRequestError(
            "replica_config: each replica needs a replica_uid of its own.", param="replica_config"
        )
    return pins


def _constraints(asked: Placement, replicas: int, device: str | None) -> Constraints:
    """One meaning from `n_gpu`, `gpu_idx` and the engine's `device`, which must agree."""
    n_gpu = None if asked.n_gpu == "auto" else int(asked.n_gpu)
    gpu_idx = tuple(dict.fromkeys(asked.gpu_idx))
    if device is not None:
        kind, _, index = device.partition(":")
        named = (int(index),) if index else gpu_idx
        if (n_gpu or gpu_idx) if kind == "cpu" else (n_gpu == 0 or gpu_idx not in ((), named)):
            raise InvalidRequestError(
                f"device: {device} contradicts n_gpu or gpu_idx. Give only one of them.",
                param="device",
            )
        gpu_idx = named
        if n_gpu is None and not gpu_idx:
            n_gpu = int(kind != "cpu")

    if n_gpu is None and gpu_idx:  # as in Xinference, the replicas share the list between them
        n_gpu = max(len(gpu_idx) // replicas, 1)
    if gpu_idx and not 0 < (n_gpu or 0) <= len(gpu_idx):
        raise InvalidRequestError(
            f"n_gpu: should be from 1 to {len(gpu_idx)}, the length of gpu_idx, got {n_gpu}.",
            param="n_gpu",
        )
    return Constraints(n_gpu, gpu_idx, asked.worker_ip)
