"""A real model's life in the console of a locked server, from the form to its stop."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.hub import smol_files
from tests.servers import SMOL, Server
from tests.web.console import (
    HOSTILE,
    button,
    confirm,
    expect_as_text,
    expect_to_fit_a_phone,
    link,
    open_form,
    sign_in,
    visit,
)
from tests.web.tab import watched_tab

SECRET = "for-this-test-only"
UID = "team/smol"  # a slash has to survive every route
CONTEXT_LENGTH = 512


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), api_key=SECRET) as running:
        yield running


@pytest.fixture(scope="module")
def launched(locked, browser):
    """The same server, once SmolLM2 has been launched from the form. The last test stops it."""
    with watched_tab(browser) as tab:
        page = tab.page
        page.goto(locked.url)
        sign_in(page, SECRET)
        outcome = open_form(page, SMOL)
        page.get_by_label("Name", exact=True).fill(UID)
        page.get_by_label("Context length").fill(str(CONTEXT_LENGTH))
        expect(outcome).to_contain_text(UID)
        button(outcome, "Launch").click()
        expect(outcome).to_contain_text(f"Launching {UID}")
        expect(outcome).to_be_focused()
        page.reload()
        expect(outcome).to_contain_text(f"{UID} is ready")
    return locked


@pytest.fixture
def page(tab, locked):
    tab.page.goto(locked.url)
    sign_in(tab.page, SECRET)
    return tab.page


@pytest.fixture
def card(launched, page):
    return page.get_by_role("article", name=UID, exact=True)


@contextmanager
def traffic(server):
    is_over = threading.Event()

    def generate():
        body = {"model": UID, "prompt": "1, 2, 3, 4,", "max_tokens": 48, "temperature": 0}
        while not is_over.is_set():
            server.post("/v1/completions", body).raise_for_status()

    thread = threading.Thread(target=generate)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def test_a_model_launched_from_the_form_runs_with_what_the_form_said(launched, page, card):
    assert launched.get(f"/v1/models/{UID}").json()["context_length"] == CONTEXT_LENGTH
    for fact in ("ready", SMOL, "1 of 1", "CPU", re.compile(r"Memory[\d.]+ [MG]iB")):
        expect(card).to_contain_text(fact)
    playground = f"{launched.url}/playground/?model=team%2Fsmol"
    expect(link(card, "Playground")).to_have_attribute("href", playground)
    expect_to_fit_a_phone(page)


def test_the_charts_follow_the_traffic(launched, card):
    with traffic(launched):
        for name in ("Tokens per second", "KV cache in use"):
            expect(card.get_by_role("figure", name=name)).to_contain_text(re.compile("[1-9]"))


def test_the_log_opens_and_closes_by_keyboard(page, card):
    button(card, "Code").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(f"Loading {UID}")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(button(card, "Logs")).to_be_focused()


def test_each_copied_snippet_calls_the_model_and_counts_against_its_key(launched, page, card):
    secret = launched.post("/v1/keys", {"name": "snippets"}).json()["secret"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"XINF_API_KEY": secret, "XINF_HOME": str(launched.home), "PATH": path}
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(card, "Code").click()
    programs = {}
    for tool, interpreter in (("curl", "sh"), ("openai SDK", sys.executable), ("xinf", "sh")):
        page.get_by_role("radio", name=tool).check()
        confirm(page, "Copy")
        expect(button(page, "Copied")).to_be_visible()
        code = page.evaluate("navigator.clipboard.readText()")
        assert SECRET not in code
        programs[tool] = subprocess.Popen(
            [interpreter, "-c", code], env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
    printed = {tool: program.communicate()[0] for tool, program in programs.items()}
    assert [program.returncode for program in programs.values()] == [0, 0, 0]
    assert json.loads(printed["curl"])["model"] == UID

    page.keyboard.press("Escape")
    visit(page, "Keys")
    usage = page.get_by_role("listitem", name="snippets").get_by_role("definition")
    expect(usage).to_have_text(["3", re.compile("^[1-9]"), re.compile("^[1-9]")])


def test_the_cluster_page_shows_whose_memory_the_model_takes(launched, page):
    [worker] = launched.get("/v1/workers").json()
    visit(page, "Cluster")
    device = page.get_by_role("article", name=worker["address"]).get_by_role("region", name="CPU")
    expect(device.get_by_role("listitem").first).to_have_text(re.compile(rf"{UID} [\d.]+ [MG]iB"))
    expect_to_fit_a_phone(page)


def test_an_inference_key_sees_the_model_and_cannot_manage_it(launched, page, card):
    secret = launched.post("/v1/keys", {"name": "app"}).json()["secret"]
    button(page, "Sign out").click()
    sign_in(page, secret)
    expect(card.get_by_role("button")).to_have_text(["Code"])
    page.goto(f"{launched.url}/#/keys")
    expect(page.get_by_role("main")).to_contain_text("This page needs an admin key")


def test_a_failed_launch_shows_its_cause_as_text_and_keeps_the_form(page, tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    for name, file in smol_files().items():
        if name != "tokenizer.json":
            (folder / name).symlink_to(file)
    cause = f"{folder} has no usable tokenizer"

    outcome = open_form(page, str(folder))
    page.get_by_label("Name", exact=True).fill("broken")
    page.get_by_label("Context length").fill("300")
    page.get_by_role("radio", name="Transformers").check()
    button(outcome, "Launch").click()
    expect_as_text(page.get_by_role("alert"), cause)
    expect_as_text(page.get_by_role("heading", level=1), HOSTILE)
    expect_to_fit_a_phone(page)

    visit(page, "Running")
    expect_as_text(page.get_by_role("alert"), cause)
    link(page, "Back to the form").click()
    expect(page.get_by_label("Name", exact=True)).to_have_value("broken")
    expect(page.get_by_label("Context length")).to_have_value("300")
    expect(page.get_by_role("radio", name="Transformers")).to_be_checked()
    expect(button(outcome, "Launch")).to_be_enabled()


def test_the_model_is_scaled_and_then_stopped(launched, page, card):
    button(card, "Scale").click()
    page.get_by_role("spinbutton", name="Replicas").fill("2")
    confirm(page, "Scale")
    expect(card).to_contain_text(re.compile("[12] of 2"))
    assert launched.get(f"/v1/models/{UID}").json()["replica"] == 2

    button(card, "Stop").click()
    confirm(page, "Stop")
    expect(page.get_by_role("main")).to_contain_text("Nothing is running yet")
    assert launched.get("/v1/models").json()["data"] == []
