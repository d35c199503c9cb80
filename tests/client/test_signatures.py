"""Code written for Xinference's client calls ours in the same way."""

import inspect

import pytest
from xinference_client.client.restful import async_restful_client, restful_client

import xinf.client

KINDS = ("Generate", "Chat", "Embedding", "Rerank", "Audio")
TWINS = [
    (getattr(xinf.client, prefix + name), getattr(module, prefix + name))
    for prefix, module in (("", restful_client), ("Async", async_restful_client))
    for name in ("Client", *(f"RESTful{kind}ModelHandle" for kind in KINDS))
]

# Each is a feature that the server does not have. docs/migration.md lists them.
NOT_SERVED = set(
    """
    abort_cluster add_model_replica get_api_relaunch get_autostart_config
    get_autostart_model_summary get_model_reload_config get_model_reload_status get_progress
    get_supervisor_relaunch get_worker_relaunch list_api_relaunches list_supervisor_relaunches
    list_worker_relaunches relaunch_api relaunch_supervisor relaunch_worker reload_model
    remove_autostart_model terminate_model_replica upsert_autostart_model vllm_models
    """.split()
)
NOT_SERVED_BY_HANDLES = {
    "RESTfulEmbeddingModelHandle": {"convert_ids_to_tokens"},
    "RESTfulAudioModelHandle": {"create_embedding", "speech"},
}


def shared_methods():
    for ours, theirs in TWINS:
        names = [name for name in dir(theirs) if not name.startswith("_")]
        missing = NOT_SERVED_BY_HANDLES.get(theirs.__name__.removeprefix("Async"), NOT_SERVED)
        for name in ["__init__"] * theirs.__name__.endswith("Client") + names:
            if name not in missing:
                yield pytest.param(ours, theirs, name, id=f"{theirs.__name__}.{name}")


@pytest.mark.parametrize(("ours", "theirs", "name"), list(shared_methods()))
def test_a_method_takes_the_same_arguments_in_the_same_order(ours, theirs, name):
    ours, theirs = getattr(ours, name), getattr(theirs, name)
    assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(theirs)
    _, *offered = inspect.signature(ours).parameters.values()
    _, *expected = inspect.signature(theirs).parameters.values()
    if expected and expected[-1].kind is inspect.Parameter.VAR_KEYWORD:
        assert offered.pop().kind is expected.pop().kind
    offered, further = offered[: len(expected)], offered[len(expected) :]
    assert [(p.name, p.kind) for p in offered] == [(p.name, p.kind) for p in expected]
    for mine, model in zip(offered, expected, strict=True):
        if (name, mine.name) == ("launch_model", "model_type"):
            # The model's files decide, which for a language model comes to the same.
            assert (mine.default, model.default) == (None, "LLM")
        else:
            assert model.default in (model.empty, mine.default), mine.name
    assert all(parameter.default is not parameter.empty for parameter in further)


def test_the_list_of_exceptions_names_only_what_they_have_and_we_lack():
    assert set(dir(restful_client.Client)) - set(dir(xinf.client.Client)) >= NOT_SERVED
