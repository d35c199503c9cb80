"""The playground on a server of its own: one with keys, no ffmpeg and a watched way out."""

import http.client
import os
import re
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import requests
from huggingface_hub import snapshot_download
from playwright.sync_api import expect

from tests.api.scripted import ANSWER, THOUGHT, write_scripted_model
from tests.audio.clips import WHISPER, encode, english
from tests.pictures import disc
from tests.servers import Server, is_gone, wait_until
from tests.web.playground import MARKUP, Playground
from xinf.web.playground import markup

KEY = "the-servers-own-secret"
API = "/playground/gradio_api"
MIB = 2**20
THINKER = "tiny:thinker"


@pytest.fixture(scope="module")
def outside():
    """Stands for the rest of the world: it is the server's proxy, and nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def host(tmp_path_factory, outside):
    """Its environment asks Gradio for all that the playground turns off."""
    folder = tmp_path_factory.mktemp("guards")
    (folder / "private.txt").write_text("private")
    env = {
        "PATH": str(Path(sys.executable).parent),
        "PYTHONPROFILEIMPORTTIME": "1",
        "GRADIO_ANALYTICS_ENABLED": "True",
        "GRADIO_ALLOWED_PATHS": str(folder),
        "http_proxy": url_of(outside),
        "https_proxy": url_of(outside),
        "no_proxy": "",
        "NO_PROXY": "",
    }
    with Server(folder, env, api_key=KEY) as server:
        # By folder, so that no launch has a reason to call out.
        whisper = snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        with ThreadPoolExecutor() as pool:
            launch = pool.submit(server.launch, whisper, model_uid="whisper")
            server.launch(write_scripted_model(folder / MARKUP), model_uid=THINKER)
            launch.result()
        server.log_before_use = server.log
        yield server


@pytest.fixture
def visit(host, outside, tab):
    """Opens the page at a model, as the console's link does for someone who has signed in."""
    tab.page.add_init_script(f"localStorage.setItem('xinf.key', '{KEY}')")
    yield lambda model: Playground(tab.page, host, model)
    assert not was_called(outside)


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


def test_a_tab_with_no_model_leads_to_a_launch_and_the_theme_is_the_consoles(host, visit):
    page = visit("<b>gone").page
    expect(page.get_by_role("alert")).to_have_text("No model named '<b>gone' is running.")
    for title, kind in ("Embeddings", "embedding model"), ("Rerank", "reranker"):
        page.get_by_role("tab", name=title).press("Enter")
        expect(page.get_by_role("heading", name=f"No {kind} is running")).to_be_visible()
        link = page.get_by_role("link", name="Launch a model")
        expect(link).to_have_js_property("href", f"{host.url}/#/launch")

    page.get_by_role("button", name="Dark theme").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(12, 12, 14)")
    assert page.evaluate("localStorage.getItem('xinf.theme')") == "dark"


def test_reasoning_is_folded_until_the_keyboard_opens_it(visit):
    playground = visit(THINKER)
    playground.choose("on")
    playground.say("What is two and two?")
    expect(playground.facts).to_be_visible()
    expect(playground.replies).to_have_text(ANSWER)
    expect(playground.panel.get_by_text(THOUGHT)).to_be_hidden()
    playground.panel.get_by_role("button", name="Reasoning").press("Enter")
    expect(playground.panel.get_by_text(THOUGHT)).to_be_visible()


def test_markup_in_a_models_name_is_shown_as_text(visit):
    playground = visit(THINKER)
    playground.add_image(disc("red"))
    playground.say("What is this?")
    expect(playground.problems).to_contain_text(f"{MARKUP} does not support images")


def test_a_compressed_recording_is_transcribed_without_ffmpeg(visit):
    playground = visit("whisper")
    playground.button("Transcribe").click()
    expect(playground.problems).to_have_text("Add a recording first.")
    playground.add("report.ogg", "audio/ogg", encode(english(5), "ogg", "libopus"))
    expect(playground.button("Play")).to_be_visible()
    playground.button("Transcribe").click()
    assert "welcome to the weekly report" in playground.rows("Segments")[0][1]


def test_a_visitor_signs_in_and_is_served_on_that_key_alone_until_it_is_revoked(host, tab):
    def count_requests():
        return {each["name"]: each["requests"] for each in host.get("/v1/keys").json()}

    secret = host.post("/v1/keys", {"name": "guest"}).json()["secret"]
    before = count_requests()
    playground = Playground(tab.page, host, THINKER)
    tab.page.get_by_label("API key").fill("wrong")
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_text("That key is unknown or revoked.")).to_be_visible()
    tab.page.get_by_label("API key").fill(secret)
    tab.page.keyboard.press("Enter")
    playground.say("Hello")
    expect(playground.facts).to_be_visible()
    assert count_requests() == before | {"guest": 1}
    assert tab.page.evaluate("localStorage.getItem('xinf.key')") == secret

    host.delete("/v1/keys/guest")
    playground.say("Hello again")
    expect(tab.page.get_by_text("The saved key is unknown or revoked.")).to_be_visible()
    tab.forgive_refusal(401)


@pytest.mark.parametrize(
    "route",
    [
        "GET /playground/start",
        f"GET {API}/app_id",
        f"GET {API}/queue/data?session_hash=a",
        f"GET {API}/upload_progress?upload_id=a",
        f"POST {API}/queue/join",
        f"POST {API}/upload",
    ],
)
def test_all_that_the_page_does_needs_a_key(host, route):
    method, path = route.split()
    assert requests.request(method, host.url + path, timeout=60).status_code == 401


def test_a_page_that_lost_its_connection_can_tell_that_the_server_is_back(host):
    app_id = host.get("/playground/start").json()["config"]["app_id"]
    assert host.get(f"{API}/app_id").json() == {"app_id": app_id}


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


def test_the_server_stops_cleanly_after_use_and_takes_the_uploads_with_it(host, visit):
    """Keep this last: it ends the server that the others share."""
    playground = visit(THINKER)
    playground.say("Hello")
    expect(playground.facts).to_be_visible()
    uploaded = Path(upload(host, "note.txt", b"mine"))
    assert uploaded.is_file()
    children = host.children()
    host.process.terminate()
    assert host.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, children)), "its processes have ended")
    assert not uploaded.exists()
    assert re.findall(r"Traceback|ERROR|Warning:", host.log) == []
