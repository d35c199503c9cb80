"""The routes that only Xinference's clients and scripts call."""

import hmac
import time
from importlib.metadata import version

import psutil
from fastapi import APIRouter, Request

from xinf.api.access import Access, allow, readable_by
from xinf.api.keyring import Caller
from xinf.api.routing import Calling, Cluster, GuardedRoute, Server
from xinf.cluster.deployment import Deployment
from xinf.cluster.descriptions import describe_progress
from xinf.errors import AuthenticationError, InvalidRequestError, NotFoundError
from xinf.protocol.keys import Login, Token
from xinf.protocol.management import ModelType
from xinf.protocol.xinference import (
    STATUS_OF_MODEL,
    ClusterStatus,
    DetailedNode,
    InstanceInfo,
    Node,
    ReplicaInfo,
    Variant,
    Version,
    WorkerStatus,
    by_engine,
    gpus_of,
)

router = APIRouter(route_class=GuardedRoute)


@router.get("/v1/cluster/auth")
@allow(Access.OPEN)
async def needs_key(server: Server) -> dict[str, bool]:
    return {"auth": server.guard.needs_key}


@router.post("/token")
@allow(Access.OPEN)
async def log_in(body: Login, server: Server) -> Token:
    """The token is the key itself, so it ends when the key is revoked.

    It is empty if the server needs no key.
    """
    if not server.guard.needs_key:
        return Token(access_token="")
    caller = server.keyring.identify(body.password)
    name = caller.name if caller else None
    if not hmac.compare_digest(body.username.encode(), (name or "").encode()) or not name:
        raise AuthenticationError(
            "Wrong username or password. They are an API key's name and its secret.",
            code="invalid_api_key",
        )
    return Token(access_token=body.password)


@router.get("/status")
async def get_status(cluster: Cluster) -> ClusterStatus:
    workers = await cluster.supervisor.workers()
    return ClusterStatus(
        uptime=int(time.time() - psutil.Process().create_time()),
        workers={worker.address: WorkerStatus.of(worker) for worker in workers},
    )


@router.get("/v1/supervisor")
async def describe_supervisor(request: Request) -> dict[str, str]:
    return {"supervisor_ip": _own_address(request)}


@router.get("/v1/cluster/info")
async def list_nodes(
    request: Request, cluster: Cluster, detailed: bool = False
) -> list[DetailedNode] | list[Node]:
    address, workers = _own_address(request), await cluster.supervisor.workers()
    if not detailed:
        return [Node(node_type="Supervisor", ip_address=address), *map(Node.of, workers)]
    memory = psutil.virtual_memory()
    supervisor = DetailedNode(
        node_type="Supervisor",
        ip_address=address,
        mem_total=memory.total,
        mem_available=memory.available,
        mem_used=memory.total - memory.available,
    )
    return [supervisor, *map(DetailedNode.of, workers)]


@router.get("/v1/cluster/version")
async def get_version() -> Version:
    return Version(version=version("xinf"), revision=None)


@router.get("/v1/cluster/devices")
@allow(Access.INFERENCE)
async def count_gpus(cluster: Cluster) -> int:
    """The most that any one worker has."""
    return max((len(gpus_of(worker)) for worker in await cluster.supervisor.workers()), default=0)


@router.get("/v1/models/instances")
@allow(Access.INFERENCE)
async def list_instances(
    cluster: Cluster, caller: Calling, model_name: str | None = None, model_uid: str | None = None
) -> list[InstanceInfo]:
    """Unlike `/v1/models`, this has launches that are under way and, by uid, one that failed."""
    deployments = cluster.supervisor.deployments
    if model_uid is None:
        found = [each for each in deployments.all() if model_name in (None, each.launch.spec.name)]
        return [_instance(each, caller) for each in sorted(found, key=lambda each: each.uid)]
    try:
        deployment = deployments.find(model_uid, or_failed=True)
    except NotFoundError:
        return []
    if deployment.ending and deployment.ending.code == "launch_cancelled":
        return []
    return [_instance(deployment, caller)]


@router.get("/v1/engines/{name}")
async def list_engines(
    name: str, cluster: Cluster, enable_virtual_env: bool = False
) -> dict[str, list[Variant] | str]:
    if enable_virtual_env:
        raise InvalidRequestError(
            "enable_virtual_env: a launch installs nothing, so only installed engines can be "
            "offered. Leave it out, and see `xinf engines`.",
            param="enable_virtual_env",
            code="unsupported_parameter",
        )
    return by_engine(name, await cluster.supervisor.engines_for(name))


@router.get("/v1/engines/{model_type}/{name}")
async def list_engines_of_type(
    model_type: ModelType, name: str, cluster: Cluster, enable_virtual_env: bool = False
) -> dict[str, list[Variant] | str]:
    cluster.supervisor.registry.find(name, model_type)
    return await list_engines(name, cluster, enable_virtual_env)


def _own_address(request: Request) -> str:
    """Where the API, and so the supervisor, took this request."""
    host, port = request.scope["server"]
    return f"{host}:{port}"


def _instance(deployment: Deployment, caller: Caller) -> InstanceInfo:
    launch, info = deployment.launch, deployment.info
    status = "ERROR" if deployment.ending else STATUS_OF_MODEL[deployment.state]
    if status == "ERROR":
        # Its replicas are gone, and a replica's entry is where Xinference's tools find the cause.
        cause = readable_by(caller, str(deployment.ending or deployment.problem))
        replicas = [
            ReplicaInfo(
                replica_id=0,
                replica_model_uid=launch.uid,
                worker_address="",
                status=status,
                error_message=cause,
            )
        ]
    else:
        heads = [part for part in describe_progress(deployment).replicas if part.rank == 0]
        replicas = [ReplicaInfo.of(number, head) for number, head in enumerate(heads)]
    return InstanceInfo(
        model_name=launch.spec.name,
        model_uid=launch.uid,
        model_ability=list(info.abilities) if info else [],
        replica=deployment.replica_count,
        n_worker=launch.constraints.n_worker,
        status=status,
        instance_created_ts=launch.created,
        replica_statuses=replicas,
    )
