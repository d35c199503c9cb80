"""Adding model families to the catalog, with Xinference's routes."""

from typing import Any, Literal

from fastapi import APIRouter

from xinf.api.routing import Cluster, GuardedRoute
from xinf.protocol.management import RegistrationRequest

router = APIRouter(prefix="/v1/model_registrations/{model_type}", route_class=GuardedRoute)

ModelType = Literal["LLM"]


@router.get("")
async def list_registrations(
    model_type: ModelType, cluster: Cluster, detailed: bool = False
) -> list[dict[str, Any]]:
    registry = cluster.supervisor.registry
    return [
        (family.model_dump(mode="json") if detailed else {})
        | {"model_name": family.model_name, "is_builtin": registry.is_builtin(name)}
        for name, family in sorted(registry.families.items())
    ]


@router.post("")
async def register_model(
    model_type: ModelType, body: RegistrationRequest, cluster: Cluster
) -> None:
    cluster.supervisor.registry.register(body.model, body.persist)


@router.get("/{name}")
async def get_registration(model_type: ModelType, name: str, cluster: Cluster) -> dict[str, Any]:
    return cluster.supervisor.registry.find(name).model_dump(mode="json")


@router.delete("/{name}")
async def unregister_model(model_type: ModelType, name: str, cluster: Cluster) -> None:
    cluster.supervisor.registry.unregister(name)
