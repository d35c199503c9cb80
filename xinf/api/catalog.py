"""The families of every type, in brief. `registrations.py` has their whole JSON."""

from fastapi import APIRouter

from xinf.api.routing import Cluster, GuardedRoute
from xinf.cluster.descriptions import describe_family
from xinf.protocol.management import EngineOffer, FamilySummary, Registered, RegistrationRequest

router = APIRouter(prefix="/v1/catalog", route_class=GuardedRoute)


@router.get("")
async def list_families(cluster: Cluster) -> list[FamilySummary]:
    registry = cluster.supervisor.registry
    families = sorted(registry.families.items())
    return [describe_family(family, registry.is_builtin(name)) for name, family in families]


@router.post("")
async def add_families(
    body: RegistrationRequest, cluster: Cluster, dry_run: bool = False
) -> Registered:
    """Each family's fields show its type."""
    registry = cluster.supervisor.registry
    if dry_run:
        families = registry.check(body.model, kind=None)
    else:
        families = registry.register(body.model, body.persist, kind=None)
    return Registered(
        families=[describe_family(family, is_builtin=False) for family in families],
        left_out=sorted({each for family in families for each in family.left_out()}),
    )


@router.get("/{name}/engines")
async def list_offers(name: str, cluster: Cluster) -> list[EngineOffer]:
    return await cluster.supervisor.engines_for(name)
