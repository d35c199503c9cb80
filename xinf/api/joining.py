"""The routes by which a worker joins. They ask for the cluster key, and for no API key."""

from fastapi import APIRouter

from xinf.api.access import Access, allow
from xinf.api.routing import Cluster, GuardedRoute
from xinf.protocol.joining import JOIN_PATH, Challenge, JoinRequest, Welcome

router = APIRouter(route_class=GuardedRoute, tags=["cluster"])


@router.get(JOIN_PATH)
@allow(Access.CLUSTER)
async def challenge(cluster: Cluster) -> Challenge:
    return cluster.doorman.challenge()


@router.post(JOIN_PATH)
@allow(Access.CLUSTER)
async def join(request: JoinRequest, cluster: Cluster) -> Welcome:
    return cluster.doorman.admit(request)
