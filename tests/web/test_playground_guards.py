"""What the playground refuses and what it leaves undone, on a server with no models."""

import http.client
import os
import re
import select
import socket
from contextlib import closing
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect

from tests.servers import Server
from xinf.web.playground import markup

KEY = "the-servers-own-secret"
API = "/playground/gradio_api"
MIB = 2**20


@pytest.fixture(scope="module")
def outside():
    """Stands for the rest of the world: it is the server's proxy, and nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def host(tmp_path_factory, outside):
    """Its environment asks Gradio for all that the playground turns off."""
    folder = tmp_path_factory.mktemp("guards")
    (folder / "tmp").mkdir()
    (folder / "private.txt").write_text("private")
    env = {
        "PYTHONPROFILEIMPORTTIME": "1",
        "TMPDIR": str(folder / "tmp"),
        "GRADIO_ANALYTICS_ENABLED": "True",
        "GRADIO_ALLOWED_PATHS": str(folder),
        "http_proxy": url_of(outside),
        "https_proxy": url_of(outside),
        "no_proxy": "",
        "NO_PROXY": "",
    }
    with Server(folder, env, api_key=KEY) as server:
        server.log_before_use = server.log
        yield server


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def was_called(listener):
    return bool(select.select([listener], [], [], 0)[0])


def upload(host, name, content):
    (path,) = host.post(f"{API}/upload", files={"files": (name, content)}).json()
    return path


def test_gradio_is_imported_on_first_use_and_torch_never(host):
    def imported(log):
        return set(re.findall(r"^import time:.*\| +(\w+)$", log, re.MULTILINE))

    assert "fastapi" in imported(host.log_before_use)
    assert "gradio" not in imported(host.log_before_use)
    assert host.get("/playground/start").ok
    assert imported(host.log) & {"gradio", "torch"} == {"gradio"}


def test_with_no_models_each_tab_leads_to_a_launch_and_nothing_calls_out(host, outside, tab):
    page = tab.page
    page.add_init_script(f"localStorage.setItem('xinf.key', '{KEY}')")
    page.goto(f"{host.url}/playground?model=<b>gone")
    expect(page.get_by_role("alert")).to_have_text("No model named '<b>gone' is running.")
    for title, kind in {
        "Compare": "language model",
        "Embeddings": "embedding model",
        "Rerank": "reranker",
        "Transcription": "speech model",
    }.items():
        page.get_by_role("tab", name=title).press("Enter")
        expect(page.get_by_role("heading", name=f"No {kind} is running")).to_be_visible()
        link = page.get_by_role("link", name="Launch a model")
        expect(link).to_have_js_property("href", f"{host.url}/#/launch")

    page.get_by_role("button", name="Dark theme").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(12, 12, 14)")
    assert page.evaluate("localStorage.getItem('xinf.theme')") == "dark"
    assert not was_called(outside)


@pytest.mark.parametrize(
    "route",
    [
        "GET /playground/start",
        f"GET {API}/queue/data?session_hash=a",
        f"GET {API}/upload_progress?upload_id=a",
        f"POST {API}/queue/join",
        f"POST {API}/upload",
    ],
)
def test_all_that_the_page_does_needs_a_key(host, route):
    method, path = route.split()
    assert requests.request(method, host.url + path, timeout=60).status_code == 401


@pytest.mark.parametrize(
    "path", ["config", "gradio_api/info", "gradio_api/startup-events", "monitoring", "site.py"]
)
def test_gradios_other_routes_are_closed(host, path):
    reply = host.get(f"/playground/{path}")
    assert reply.status_code == 404
    assert "The playground has no" in reply.text


def test_only_an_upload_is_served_or_taken_for_a_file(host, outside):
    uploaded = upload(host, "note.txt", b"mine")
    assert host.get(f"{API}/file={uploaded}").content == b"mine"
    private = host.home / "private.txt"
    roundabout = f"{Path(uploaded).parent}/{os.path.relpath(private, Path(uploaded).parent)}"
    for name in str(private), roundabout, url_of(outside):
        assert host.get(f"{API}/file={name.replace('/', '%2F')}").status_code == 404
        file = {"path": name, "meta": {"_type": "gradio.FileData"}}
        event = {"fn_index": 0, "session_hash": "a", "data": [{"text": "", "files": [file]}]}
        assert host.post(f"{API}/queue/join", event).status_code == 404
    assert not was_called(outside)


@pytest.mark.parametrize("name", ["page.html", "drawing.svg", "script.js"])
def test_an_upload_that_a_browser_could_run_is_only_a_download(host, name):
    headers = host.get(f"{API}/file={upload(host, name, b'<p>')}").headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"].startswith("attachment")
    assert headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize(
    ("path", "header", "status"),
    [
        ("upload", {"Content-Length": str(101 * MIB)}, 413),
        ("queue/join", {"Content-Length": str(9 * MIB)}, 413),
        ("upload", {"Transfer-Encoding": "chunked"}, 400),
    ],
)
def test_a_body_too_large_or_of_unknown_size_is_refused_unread(host, path, header, status):
    with closing(http.client.HTTPConnection("127.0.0.1", host.port, timeout=60)) as connection:
        connection.request("POST", f"{API}/{path}", headers={"X-Api-Key": KEY, **header})
        assert connection.getresponse().status == status


@pytest.mark.parametrize(
    "source", ["<script>1</script>", "![a](http://127.0.0.1/a.png)", "[a](javascript:alert(1))"]
)
def test_a_replys_markdown_can_run_and_load_nothing(source):
    assert not re.search('<script|<img|href="javascript', markup.markdown(source))


def test_uploads_go_with_the_server(host):
    """Keep this last: it ends the server that the others share."""
    uploaded = Path(upload(host, "note.txt", b"mine"))
    assert uploaded.is_file()
    host.process.terminate()
    assert host.process.wait(60) == 0
    assert list((host.home / "tmp").glob("xinf-playground-*")) == []
    assert not uploaded.exists()
    assert "Traceback" not in host.log
