import subprocess
import sys

import pytest

import xinf
import xinf.client


def public_names(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


def test_the_package_exports_the_client_and_the_errors():
    assert sorted(xinf.__all__) == [
        "AsyncRESTfulClient",
        "AuthenticationError",
        "ConflictError",
        "GoneError",
        "InvalidRequestError",
        "LaunchError",
        "NotFoundError",
        "OverloadedError",
        "PermissionDeniedError",
        "RESTfulClient",
        "RequestTooLargeError",
        "UnavailableError",
        "XinfError",
    ]
    assert xinf.RESTfulClient is xinf.client.RESTfulClient
    with pytest.raises(AttributeError, match="Client"):
        _ = xinf.Client


def test_the_client_package_has_xinferences_names():
    kinds = ("Audio", "Chat", "Embedding", "Generate", "Rerank")
    names = sorted(
        ["Client", "Context", "RESTfulClient", *(f"RESTful{kind}ModelHandle" for kind in kinds)]
    )
    assert sorted(xinf.client.__all__) == [f"Async{name}" for name in names] + names
    assert xinf.client.Client is xinf.RESTfulClient
    assert xinf.client.AsyncClient is xinf.AsyncRESTfulClient


def test_every_error_class_is_exported():
    errors = [value for value in vars(xinf.errors).values() if isinstance(value, type)]
    assert {e.__name__ for e in errors if issubclass(e, xinf.XinfError)} <= set(xinf.__all__)


@pytest.mark.parametrize("prefix", ["", "Async"])
def test_the_clients_and_their_handles_have_only_the_promised_methods(prefix):
    def methods(name):
        return public_names(getattr(xinf.client, prefix + name))

    assert methods("RESTfulClient") == [
        "abort_request",
        "api_key",
        "apply_stack",
        "cancel_launch_model",
        "close",
        "confirm_and_remove_model",
        "create_context",
        "create_key",
        "describe_model",
        "get_context",
        "get_instance_info",
        "get_launch_model_progress",
        "get_model",
        "get_model_logs",
        "get_model_registration",
        "get_supervisor_info",
        "get_workers_info",
        "launch_model",
        "list_cached_models",
        "list_contexts",
        "list_deletable_models",
        "list_keys",
        "list_model_registrations",
        "list_models",
        "load_adapter",
        "login",
        "plan_launch",
        "query_engine_by_model_name",
        "register_model",
        "revoke_key",
        "run_batch",
        "scale_model",
        "terminate_model",
        "unload_adapter",
        "unregister_model",
    ]
    assert methods("Context") == [
        "append",
        "delete",
        "describe",
        "detokenize",
        "fork",
        "forward",
        "generate",
        "mask",
        "tokenize",
        "truncate",
    ]
    assert methods("RESTfulGenerateModelHandle") == ["close", "generate"]
    assert methods("RESTfulChatModelHandle") == ["chat", "close", "generate"]
    assert methods("RESTfulEmbeddingModelHandle") == ["close", "create_embedding"]
    assert methods("RESTfulRerankModelHandle") == ["close", "rerank"]
    assert methods("RESTfulAudioModelHandle") == ["close", "transcriptions", "translations"]


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        (["-c", "import xinf"], set()),
        (["-m", "xinf", "--help"], set()),
        (["-m", "xinf", "launch", "--help"], set()),
        (["-m", "xinf", "run", "--help"], set()),
        (["-c", "from xinf import RESTfulClient"], {"requests"}),
    ],
)
def test_importing_and_asking_for_help_load_nothing_heavy(arguments, allowed):
    heavy = set("fastapi httpx2 huggingface_hub numpy pydantic requests rich torch".split())
    command = [sys.executable, "-X", "importtime", *arguments]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert imported & heavy == allowed
