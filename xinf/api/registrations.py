"""Adding model families to the catalog, with Xinference's routes."""

from typing import Any, Literal, cast

from fastapi import APIRouter

from xinf.api.routing import Cluster, GuardedRoute
from xinf.errors import InvalidRequestError
from xinf.model.kinds import KINDS
from xinf.protocol.management import ModelType, RegistrationRequest

router = APIRouter(prefix="/v1/model_registrations/{model_type}", route_class=GuardedRoute)

# Xinference's. Tools that list every type get an empty list for those that xinf does not serve.
AnyType = Literal[ModelType, "image", "video", "flexible"]


@router.get("")
async def list_registrations(
    model_type: AnyType, cluster: Cluster, detailed: bool = False
) -> list[dict[str, Any]]:
    registry = cluster.supervisor.registry
    return [
        (family.describe() if detailed else {})
        | {"model_name": family.model_name, "is_builtin": registry.is_builtin(name)}
        for name, family in sorted(registry.families.items())
        if family.kind == model_type
    ]


@router.post("")
async def register_model(model_type: AnyType, body: RegistrationRequest, cluster: Cluster) -> None:
    cluster.supervisor.registry.register(body.model, body.persist, _served(model_type))


@router.get("/{name}")
async def get_registration(model_type: AnyType, name: str, cluster: Cluster) -> dict[str, Any]:
    return cluster.supervisor.registry.find(name, _served(model_type)).describe()


@router.delete("/{name}")
async def unregister_model(model_type: AnyType, name: str, cluster: Cluster) -> None:
    cluster.supervisor.registry.unregister(name, _served(model_type))


def _served(model_type: AnyType) -> ModelType:
    if model_type not in KINDS:
        raise InvalidRequestError(
            f"model_type: xinf serves the types {', '.join(KINDS)}, not {model_type}.",
            param="model_type",
        )
    return cast(ModelType, model_type)
