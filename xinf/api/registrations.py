"""Adding model families to the catalog, with Xinference's routes."""

from typing import Any, Literal

from fastapi import APIRouter

from xinf.api.routing import Cluster, GuardedRoute
from xinf.cluster.registry import Registry
from xinf.errors import InvalidRequestError
from xinf.model.family import Family
from xinf.model.files import is_gguf
from xinf.protocol.management import RegistrationRequest

router = APIRouter(prefix="/v1/model_registrations/{model_type}", route_class=GuardedRoute)

# Xinference's. Tools that list every type get an empty list for those that xinf does not serve.
ModelType = Literal["LLM", "embedding", "rerank", "audio", "image", "video", "flexible"]


@router.get("")
async def list_registrations(
    model_type: ModelType, cluster: Cluster, detailed: bool = False
) -> list[dict[str, Any]]:
    registry = cluster.supervisor.registry
    families = registry.families if model_type == "LLM" else {}
    return [
        (_describe(family) if detailed else {})
        | {"model_name": family.model_name, "is_builtin": registry.is_builtin(name)}
        for name, family in sorted(families.items())
    ]


@router.post("")
async def register_model(
    model_type: ModelType, body: RegistrationRequest, cluster: Cluster
) -> None:
    _registry(cluster, model_type).register(body.model, body.persist)


@router.get("/{name}")
async def get_registration(model_type: ModelType, name: str, cluster: Cluster) -> dict[str, Any]:
    return _describe(_registry(cluster, model_type).find(name))


@router.delete("/{name}")
async def unregister_model(model_type: ModelType, name: str, cluster: Cluster) -> None:
    _registry(cluster, model_type).unregister(name)


def _registry(cluster: Cluster, model_type: ModelType) -> Registry:
    if model_type != "LLM":
        raise InvalidRequestError(
            f"model_type: xinf serves only LLMs, not {model_type} models.", param="model_type"
        )
    return cluster.supervisor.registry


def _describe(family: Family) -> dict[str, Any]:
    """With a spec for each variant, as Xinference gives it. It can be registered again."""
    specs = [
        {
            "model_format": each.format,
            "model_size_in_billions": each.size,
            "quantization": each.quantization,
            "model_hub": each.hub,
            "model_id": each.id,
            "model_revision": each.revision,
            "model_uri": each.path,
            "model_file_name_template": each.gguf if is_gguf(each.gguf or "") else None,
        }
        for each in family.variants
    ]
    return family.model_dump(mode="json", exclude={"model_specs"}) | {"model_specs": specs}
