"""Who gets in: keys, roles, and what stands in for them on a server that has none."""

import http.client
import re
from contextlib import closing

import anthropic
import pytest
import requests

import xinf
from tests.cli.commands import complaint, output
from tests.servers import Server, free_port
from xinf.api.app import ROUTERS

OPEN = {
    "GET /",
    "GET /assets/{name}",
    "GET /health",
    "GET /health/ready",
    "GET /playground",
    "GET /playground/{path:path}",
    "GET /v1/cluster/auth",
    "POST /playground/{path:path}",
    "POST /token",
}
CLUSTER = {"GET /v1/cluster/join", "POST /v1/cluster/join"}
VERBS = ("append", "fork", "forward", "generate", "mask", "truncate")
INFERENCE = {
    "GET /metrics",
    "GET /openapi.json",
    "DELETE /v1/responses/{response_id}",
    "GET /v1/cluster/devices",
    "GET /v1/contexts",
    "POST /v1/contexts",
    "GET /v1/contexts/{id}",
    "DELETE /v1/contexts/{id}",
    *(f"POST /v1/contexts/{{id}}/{verb}" for verb in VERBS),
    "GET /v1/models",
    "GET /v1/models/instances",
    "GET /v1/responses/{response_id}",
    "GET /v1/whoami",
    "POST /detokenize",
    "POST /tokenize",
    "POST /v1/audio/transcriptions",
    "POST /v1/audio/translations",
    "POST /v1/detokenize",
    "POST /v1/embeddings",
    "POST /v1/messages",
    "POST /v1/messages/count_tokens",
    "POST /v1/rerank",
    "POST /v1/responses",
    "POST /v1/tokenize",
    "POST /v2/rerank",
    "GET /v1/models/{uid:path}",
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "DELETE /v1/files/{file_id}",
    "GET /v1/batches",
    "GET /v1/batches/{batch_id}",
    "GET /v1/files",
    "GET /v1/files/{file_id}",
    "GET /v1/files/{file_id}/content",
    "POST /v1/batches",
    "POST /v1/batches/{batch_id}/cancel",
    "POST /v1/files",
    "POST /v1/models/{uid:path}/requests/{request_id:path}/abort",
}
ROUTES = [f"{m} {route.path}" for r in ROUTERS for route in r.routes for m in sorted(route.methods)]
IN_WORDS = {  # Anthropic's errors have no code
    "needs an API key": "missing_api_key",
    "unknown or revoked": "invalid_api_key",
    "needs an admin key": "admin_key_required",
    "only to localhost": "host_not_allowed",
    "web pages": "origin_not_allowed",
}
ADMIN_SECRET = "the operator's own secret"


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"} if secret else {}


def call(server, route, headers):
    method, path = route.split()
    url = server.url + re.sub(r"{.*?}", "nothing", path)
    return requests.request(method, url, headers=headers, timeout=60)


def code_of(reply):
    if reply.ok:
        return None
    error = reply.json()["error"]
    if "/v1/messages" not in reply.url:
        return error["code"]
    return next((code for words, code in IN_WORDS.items() if words in error["message"]), None)


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), {"XINF_API_KEY": ADMIN_SECRET}) as running:
        yield running


@pytest.fixture(scope="module")
def admin(locked):
    with xinf.RESTfulClient(locked.url, ADMIN_SECRET) as client:
        yield client


@pytest.fixture(scope="module")
def app_secret(admin):
    return admin.create_key("app")["secret"]


def test_the_lists_of_exceptions_name_only_real_routes():
    assert set(ROUTES) >= OPEN | CLUSTER | INFERENCE


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_needs_an_admin_key_unless_it_is_listed_here(locked, app_secret, route):
    secrets = None, "a guess", app_secret, ADMIN_SECRET
    codes = [code_of(call(locked, route, bearer(secret))) for secret in secrets]
    refusals = ["missing_api_key", "invalid_api_key", "admin_key_required"]
    expected = [] if route in OPEN | CLUSTER else refusals[:2] if route in INFERENCE else refusals
    assert codes[: len(expected)] == expected
    assert not set(codes[len(expected) :]) & set(refusals)


@pytest.mark.parametrize("route", ROUTES)
def test_with_no_key_no_route_answers_a_web_page(server, route):
    foreign = call(server, route, {"Origin": "https://pages.example"})
    assert (foreign.status_code, code_of(foreign)) == (403, "origin_not_allowed")
    name = f"pages.example:{server.port}"
    rebound = call(server, route, {"Host": name, "Origin": f"http://{name}"})
    assert (rebound.status_code, code_of(rebound)) == (403, "host_not_allowed")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:9997"}, 200),
        ({"Host": "[::1]:9997", "Origin": "http://[::1]:9997"}, 200),
        ({"Authorization": "Bearer unused"}, 200),
        ({"Host": "localhost.pages.example"}, 403),
        ({"Host": "127.0.0.1.pages.example"}, 403),
        ({"Host": "localhost:9997@pages.example"}, 403),
        ({"Host": "localhost:9997", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_with_no_key_only_local_names_and_its_own_origin_pass(server, headers, status):
    assert server.get("/v1/models", headers=headers).status_code == status


def test_with_a_key_the_server_answers_to_any_name(locked):
    assert call(locked, "GET /v1/models", bearer(ADMIN_SECRET) | {"Host": "models.example"}).ok


def test_anthropics_sdk_sends_its_key_in_either_header(locked, app_secret):
    def count(**keys):
        with anthropic.Anthropic(base_url=locked.url, max_retries=0, **keys) as sdk:
            sdk.messages.count_tokens(model="m", messages=[{"role": "user", "content": "a"}])

    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        count(api_key="a guess")
    for keys in ({"api_key": app_secret}, {"auth_token": app_secret}):
        with pytest.raises(anthropic.NotFoundError):
            count(**keys)
    assert call(locked, "GET /v1/models", bearer(app_secret) | {"x-api-key": "another's"}).ok


def test_a_refusal_does_not_wait_for_the_body(locked):
    with closing(http.client.HTTPConnection("127.0.0.1", locked.port, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", headers={"Content-Length": "1000"})
        reply = connection.getresponse()
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_a_keys_name_and_secret_log_in(locked, app_secret):
    assert requests.get(f"{locked.url}/v1/cluster/auth").json() == {"auth": True}

    def log_in(username, password):
        login = {"username": username, "password": password}
        return requests.post(f"{locked.url}/token", json=login)

    assert call(locked, "GET /v1/models", bearer(log_in("app", app_secret).json()["access_token"]))
    assert log_in("app", "wröng").status_code == 401
    assert log_in("app", ADMIN_SECRET).status_code == 401


def test_the_client_raises_what_xinferences_users_catch(locked, app_secret):
    with xinf.RESTfulClient(locked.url, "a guess") as client, pytest.raises(RuntimeError) as caught:
        client.list_models()
    assert caught.type is xinf.AuthenticationError
    denied = pytest.raises(xinf.PermissionDeniedError, match="'app' is an inference key")
    with xinf.RESTfulClient(locked.url, app_secret) as client, denied:
        client.create_key("better", "admin")


def test_commands_send_the_key_from_the_flag_or_the_environment(locked):
    assert "needs an API key" in complaint("list", "-e", locked.url)
    assert output("list", "--json", "-e", locked.url, "-ak", ADMIN_SECRET) == "[]\n"
    secret = output("keys", "create", "remote", "-e", locked.url, env=locked.env).strip()
    assert call(locked, "GET /v1/models", bearer(secret)).ok
    output("keys", "revoke", "remote", "-e", locked.url, env=locked.env)
    assert call(locked, "GET /v1/models", bearer(secret)).status_code == 401


def test_key_names_are_checked_and_never_reused(admin, app_secret):
    for name in ("app", "XINF_API_KEY"):
        with pytest.raises(xinf.ConflictError):
            admin.create_key(name)
    with pytest.raises(xinf.InvalidRequestError, match="letters, digits"):
        admin.create_key("../app")
    with pytest.raises(xinf.NotFoundError, match="no key named 'ap'"):
        admin.revoke_key("ap")


def test_the_first_key_locks_a_running_server_and_revoking_it_does_not_unlock_it(tmp_path):
    with Server(tmp_path) as server:
        assert server.get("/v1/cluster/auth").json() == {"auth": False}
        secret = output("keys", "create", "me", "--role", "admin", env=server.env).strip()
        assert server.get("/v1/models").status_code == 401
        assert call(server, "GET /v1/keys", bearer(secret)).json()[0]["name"] == "me"
        assert not any(secret.encode() in f.read_bytes() for f in tmp_path.glob("state.db*"))
        output("keys", "revoke", "me", env=server.env)
        assert call(server, "GET /v1/models", bearer(secret)).status_code == 401
        assert server.get("/v1/models").status_code == 401

    with Server(tmp_path, {"XINF_API_KEY": secret}) as server:  # as a client's shell would have it
        assert call(server, "GET /v1/models", bearer(secret)).status_code == 401
        assert call(server, "GET /v1/models", {}).status_code == 401


def test_another_address_needs_a_live_admin_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_HOME", str(tmp_path))
    output("keys", "create", "app")
    secret = output("keys", "create", "old", "--role", "admin").strip()
    with Server(tmp_path, host="0.0.0.0") as server:
        assert call(server, "DELETE /v1/keys/old", bearer(secret)).ok
        assert server.get("/v1/models").status_code == 401
    refusal = complaint("serve", "--host", "0.0.0.0", "--port", free_port(), timeout=60)
    assert "xinf keys create admin --role admin" in refusal
    assert [line.split()[:2] for line in output("keys", "list").splitlines()] == [
        ["NAME", "ROLE"],
        ["app", "inference"],
        ["old", "admin"],
    ]


def test_a_key_is_told_its_own_name_and_role(locked, app_secret):
    reply = locked.get("/v1/whoami", headers=bearer(app_secret))
    assert reply.json() == {"name": "app", "role": "inference"}
