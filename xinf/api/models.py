"""Launching, inspecting and terminating models.

A uid may hold slashes, so the routes with a suffix come before the bare ones.
"""

from fastapi import APIRouter

from xinf.api.routing import Cluster, GuardedRoute
from xinf.engine.engine import EngineStats
from xinf.protocol.management import (
    AbortResult,
    Launched,
    LaunchProgress,
    LaunchRequest,
    ModelDescription,
    ModelList,
)

router = APIRouter(prefix="/v1/models", route_class=GuardedRoute)


@router.get("")
async def list_models(cluster: Cluster) -> ModelList:
    return ModelList(data=await cluster.supervisor.list_models())


@router.post("")
async def launch_model(body: LaunchRequest, cluster: Cluster, wait_ready: bool = True) -> Launched:
    return Launched(model_uid=await cluster.supervisor.launch(body, wait_ready))


@router.get("/{uid:path}/progress")
async def get_launch_progress(uid: str, cluster: Cluster) -> LaunchProgress:
    return await cluster.supervisor.progress(uid)


@router.get("/{uid:path}/stats")
async def get_engine_stats(uid: str, cluster: Cluster) -> EngineStats:
    return await cluster.stats(uid)


@router.post("/{uid:path}/cancel")
async def cancel_launch(uid: str, cluster: Cluster) -> None:
    await cluster.supervisor.cancel(uid)


@router.post("/{uid:path}/requests/{request_id:path}/abort")
async def abort_request(uid: str, request_id: str, cluster: Cluster) -> AbortResult:
    return AbortResult(msg="DONE" if await cluster.abort(uid, request_id) else "NOT_FOUND")


@router.get("/{uid:path}")
async def describe_model(uid: str, cluster: Cluster) -> ModelDescription:
    return await cluster.supervisor.describe(uid)


@router.delete("/{uid:path}")
async def terminate_model(uid: str, cluster: Cluster) -> None:
    await cluster.supervisor.terminate(uid)
