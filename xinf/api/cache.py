"""Listing and deleting downloaded models, with Xinference's routes."""

from typing import Annotated

from fastapi import APIRouter, Query

from xinf.api.routing import Cluster, GuardedRoute
from xinf.cluster.caches import Caches
from xinf.protocol.cache import CachedModelList, DeletablePaths, DeletionResult

router = APIRouter(prefix="/v1/cache/models", route_class=GuardedRoute)

Version = Annotated[str, Query(max_length=1024)]
Filter = Annotated[str | None, Query(max_length=1024)]


@router.get("")
async def list_cached_models(
    cluster: Cluster, model_name: Filter = None, worker_ip: Filter = None
) -> CachedModelList:
    return CachedModelList(list=await Caches(cluster.supervisor, worker_ip).models(model_name))


@router.get("/files")
async def list_deletable_files(
    cluster: Cluster, model_version: Version, worker_ip: Filter = None
) -> DeletablePaths:
    caches = Caches(cluster.supervisor, worker_ip)
    return DeletablePaths(paths=await caches.deletable(model_version))


@router.delete("")
async def remove_cached_model(
    cluster: Cluster, model_version: Version, worker_ip: Filter = None
) -> DeletionResult:
    await Caches(cluster.supervisor, worker_ip).remove(model_version)
    return DeletionResult(result=True)
