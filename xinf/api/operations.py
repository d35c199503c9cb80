"""The routes for whoever runs the server: probes, counters, metrics and a model's log."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response

from xinf.api import metrics
from xinf.api.access import Access, allow
from xinf.api.readiness import Condition, Health
from xinf.api.routing import Cluster, GuardedRoute, Server
from xinf.engine.engine import EngineStats

router = APIRouter(route_class=GuardedRoute)


@dataclass(frozen=True, slots=True)
class ReplicaStats:
    model_uid: str
    replica_id: str
    stats: EngineStats | None  # none if it did not answer in time


@router.get("/health")
@allow(Access.OPEN)
async def check_liveness() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/health/ready")
@allow(Access.OPEN)
async def check_readiness(server: Server, response: Response) -> dict[str, Condition]:
    """For load balancers. It needs no key, so it says one word and names no model."""
    status = await server.readiness.status()
    if status in ("stuck", "draining"):
        response.status_code = 503
    return {"status": status}


@router.get("/health/models")
async def check_models(server: Server) -> Health:
    return await server.readiness.survey()


@router.get("/metrics")
@allow(Access.INFERENCE)  # so that Prometheus need not hold an admin key
async def scrape(server: Server) -> Response:
    text = await metrics.render(server.gateway, server.ledger)
    return Response(text, media_type=metrics.CONTENT_TYPE)


@router.get("/v1/stats")
async def list_replica_stats(cluster: Cluster) -> list[ReplicaStats]:
    """The counters of every ready replica. It wakes no model, and keeps none awake."""
    return [ReplicaStats(*key, stats) for key, stats in (await cluster.all_stats()).items()]


@router.get("/v1/models/{uid:path}/logs")
async def get_logs(
    uid: str, cluster: Cluster, lines: Annotated[int, Query(ge=1, le=10_000)] = 200
) -> dict[str, str]:
    return await cluster.supervisor.logs(uid, lines)
