import subprocess
import sys

import pytest

import xinf
import xinf.client


def public_names(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


def test_the_package_exports_the_client_and_the_errors():
    assert sorted(xinf.__all__) == [
        "AuthenticationError",
        "ConflictError",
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


def test_every_error_class_is_exported():
    errors = [value for value in vars(xinf.errors).values() if isinstance(value, type)]
    assert {e.__name__ for e in errors if issubclass(e, xinf.XinfError)} <= set(xinf.__all__)


def test_the_client_and_its_handles_have_only_the_promised_methods():
    assert public_names(xinf.RESTfulClient) == [
        "abort_request",
        "cancel_launch_model",
        "close",
        "create_key",
        "describe_model",
        "get_launch_model_progress",
        "get_model",
        "get_model_logs",
        "get_model_registration",
        "get_workers_info",
        "launch_model",
        "list_keys",
        "list_model_registrations",
        "list_models",
        "plan_launch",
        "register_model",
        "revoke_key",
        "scale_model",
        "terminate_model",
        "unregister_model",
    ]
    assert public_names(xinf.client.RESTfulGenerateModelHandle) == ["generate"]
    assert public_names(xinf.client.RESTfulChatModelHandle) == ["chat", "generate"]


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
    heavy = {"fastapi", "huggingface_hub", "numpy", "pydantic", "requests", "rich", "torch"}
    command = [sys.executable, "-X", "importtime", *arguments]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert imported & heavy == allowed
