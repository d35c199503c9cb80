"""Launching, inspecting and terminating models.

A uid may hold slashes, so the routes with a suffix come before the bare ones.
"""

from fastapi import APIRouter

from xinf.api.access import Access, allow, readable_by
from xinf.api.keyring import Caller
from xinf.api.routing import Calling, Cluster, GuardedRoute, Server
from xinf.engine.engine import EngineStats
from xinf.protocol.management import (
    AbortResult,
    Launched,
    LaunchPlan,
    LaunchProgress,
    LaunchRequest,
    Lora,
    ModelDescription,
    ModelList,
    ScaleRequest,
)

router = APIRouter(prefix="/v1/models", route_class=GuardedRoute)


@router.get("")
@allow(Access.INFERENCE)
async def list_models(cluster: Cluster, caller: Calling) -> ModelList:
    models = await cluster.supervisor.list_models()
    adapters = await cluster.supervisor.list_adapters()
    return ModelList(data=[_shown_to(caller, model) for model in (*models, *adapters)])


@router.post("")
async def launch_model(
    body: LaunchRequest, cluster: Cluster, wait_ready: bool = True, dry_run: bool = False
) -> LaunchPlan | Launched:
    if dry_run:
        return await cluster.supervisor.dry_run(body)
    return Launched(model_uid=await cluster.supervisor.launch(body, wait_ready))


@router.get("/{uid:path}/progress")
async def get_launch_progress(uid: str, cluster: Cluster) -> LaunchProgress:
    return await cluster.supervisor.progress(uid)


@router.get("/{uid:path}/stats")
async def get_engine_stats(uid: str, cluster: Cluster) -> EngineStats:
    return await cluster.stats(uid)


@router.post("/{uid:path}/scale")
async def scale_model(
    uid: str, body: ScaleRequest, cluster: Cluster, wait_ready: bool = True
) -> None:
    await cluster.supervisor.scale(uid, body.replica, wait_ready)


@router.post("/{uid:path}/cancel")
async def cancel_launch(uid: str, cluster: Cluster) -> None:
    await cluster.supervisor.cancel(uid)


@router.post("/{uid:path}/adapters")
async def load_adapter(uid: str, body: Lora, cluster: Cluster) -> Launched:
    await cluster.load_adapter(uid, body.lora_name, body.local_path)
    return Launched(model_uid=f"{uid}:{body.lora_name}")


@router.delete("/{uid:path}/adapters/{name:path}")
async def unload_adapter(uid: str, name: str, cluster: Cluster) -> None:
    await cluster.unload_adapter(uid, name)


@router.post("/{uid:path}/requests/{request_id:path}/abort")
@allow(Access.INFERENCE)
async def abort_request(uid: str, request_id: str, server: Server, caller: Calling) -> AbortResult:
    names = server.ledger.abortable(caller, request_id)
    found = [await server.gateway.abort(uid, name) for name in names]
    return AbortResult(msg="DONE" if any(found) else "NOT_FOUND")


@router.get("/{uid:path}")
@allow(Access.INFERENCE)
async def describe_model(uid: str, cluster: Cluster, caller: Calling) -> ModelDescription:
    return _shown_to(caller, await cluster.supervisor.describe(uid))


@router.delete("/{uid:path}")
async def terminate_model(uid: str, cluster: Cluster) -> None:
    await cluster.supervisor.terminate(uid)


def _shown_to(caller: Caller, model: ModelDescription) -> ModelDescription:
    return model.model_copy(update={"error": model.error and readable_by(caller, model.error)})
