"""What the cluster has to run models on."""

from fastapi import APIRouter

from xinf.api.routing import Cluster, GuardedRoute
from xinf.protocol.management import WorkerDescription

router = APIRouter(prefix="/v1/workers", route_class=GuardedRoute)


@router.get("")
async def list_workers(cluster: Cluster) -> list[WorkerDescription]:
    return await cluster.supervisor.workers()
