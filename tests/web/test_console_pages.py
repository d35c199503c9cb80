"""The console with no model running, beside a local hub that shows what is downloaded."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.cluster.test_downloads import hub_settings
from tests.hub import Hub, smol_files
from tests.servers import Server, wait_until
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

SPEC = {"model_size_in_billions": "0_135", "model_id": "acme/chat"}
FAMILY = {
    "version": 2,
    "model_name": "homemade",
    "model_description": f"Café {HOSTILE}",
    "model_lang": ["en"],
    "model_ability": ["generate"],
    "model_specs": [
        SPEC | {"model_format": "pytorch", "quantization": "none"},
        SPEC | {"model_format": "awq", "quantization": "Int4"},
    ],
}


@pytest.fixture(scope="module")
def hub():
    with Hub(smol_files()) as running:
        running.trickle = True
        yield running


@pytest.fixture(scope="module")
def idle(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Server(home, hub_settings(hub, home)) as running:
        yield running


@pytest.fixture
def page(tab, idle):
    tab.page.goto(idle.url)
    return tab.page


def test_an_empty_server_leads_by_keyboard_to_a_catalog_that_is_searched_and_filtered(page):
    expect(page.get_by_role("main")).to_contain_text("Nothing is running yet")
    link(page, "Browse the catalog").press("Enter")
    expect(page.get_by_role("searchbox")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.type("minilm")
    names = page.get_by_role("main").get_by_role("link").locator("strong")
    expect(names).to_contain_text(["all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"])
    expect_to_fit_a_phone(page)
    page.get_by_role("radio", name="Rerank").check()
    expect(names).to_have_text(["ms-marco-MiniLM-L6-v2"])
    page.get_by_label("Ability").select_option("vision")
    expect(page.get_by_role("main")).to_contain_text("No family matches")


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    switch = button(page, "Switch between light and dark")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    switch.click()
    page.reload()
    expect(switch).to_be_visible()
    assert not is_dark()
    assert page.evaluate("localStorage['xinf.theme']") == "light"


def test_the_fit_is_known_before_a_download_which_shows_its_bytes_and_can_be_cancelled(
    tab, page, idle, hub
):
    outcome = open_form(page, "https://huggingface.co/acme/chat/tree/main")
    expect(outcome).to_contain_text("It fits")
    page.get_by_label("Context length").fill("1")
    expect(page.get_by_label("Context length")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Context length").fill("")
    page.get_by_text("More settings").click()
    page.get_by_label("Engine options").fill('{"kv_cache_tokens": 1000000000}')
    expect(outcome).to_contain_text("It does not fit")
    expect(button(outcome, "Launch")).to_be_disabled()
    tab.forgive_refusal(400)
    assert "model.safetensors" not in dict(hub.transfers)

    page.get_by_label("Engine options").fill("")
    button(outcome, "Launch").click()
    total = round(sum(file.stat().st_size for file in hub.files.values()) / 2**20)
    expect(outcome).to_contain_text(re.compile(rf"[1-9]\d MiB of {total} MiB"))
    expect(outcome.locator("[aria-current=step]")).to_have_text("Download")
    button(outcome, "Cancel").click()
    confirm(page, "Cancel the launch")
    expect(button(outcome, "Launch")).to_be_enabled()
    wait_until(lambda: hub.open_transfers == 0, "the hub sees the connection close")

    visit(page, "Library")
    entry = page.get_by_role("listitem", name="acme/chat")
    expect(entry).to_contain_text(re.compile(r"incomplete.*[1-9]\d MiB"))
    button(entry, "Delete").click()
    confirm(page, "Delete")
    expect(page.get_by_role("main")).to_contain_text("Nothing is downloaded")
    assert idle.get("/v1/cache/models").json()["list"] == []


def test_a_family_is_checked_as_it_is_typed_and_its_form_offers_only_what_can_run(tab, page, idle):
    visit(page, "Library")
    button(page, "Add a family").click()
    dialog = page.get_by_role("dialog")
    page.get_by_label("Family JSON").fill(json.dumps(FAMILY | {"context_length": "long"}))
    expect(dialog.get_by_role("alert")).to_contain_text("model.context_length")
    expect(button(dialog, "Add")).to_be_disabled()
    tab.forgive_refusal(400)

    from_notepad = json.dumps(FAMILY, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    file = {"name": "f.json", "mimeType": "text/plain", "buffer": from_notepad.encode("utf-16")}
    dialog.locator("[type=file]").set_input_files(file)
    expect(dialog).to_contain_text("Valid: homemade")
    confirm(page, "Add")
    entry = page.get_by_role("listitem", name="homemade")
    expect_as_text(entry, FAMILY["model_description"])

    link(entry, "Launch").click()
    expect_as_text(page.get_by_role("main"), FAMILY["model_description"])
    expect(page.get_by_role("option", name="AWQ Int4")).to_be_disabled()
    page.get_by_text("Why are some unavailable?").click()
    expect(page.get_by_role("listitem").filter(has_text="llama.cpp")).to_contain_text("GGUF")
    expect(page.get_by_role("radio", name="Transformers")).to_be_enabled()
    expect(page.get_by_role("radio", name=re.compile("llama.cpp.*GGUF"))).to_be_disabled()
    expect(page.get_by_role("complementary")).to_contain_text("It fits")

    visit(page, "Library")
    button(entry, "Remove").click()
    confirm(page, "Remove")
    expect(page.get_by_role("main")).to_contain_text("No custom families")
    assert idle.get("/v1/model_registrations/LLM/homemade").status_code == 404


def create_key(page, name):
    button(page, "Create a key").click()
    page.get_by_label("Name", exact=True).fill(name)
    confirm(page, "Create")
    secret = page.get_by_role("dialog", name=f"The key {name}").locator("code").inner_text()
    confirm(page, "Done")
    return secret


def test_the_first_key_locks_the_server_signs_in_and_revokes_another(tab, tmp_path):
    page = tab.page

    def status_with(secret):
        return server.get("/v1/models", headers={"x-api-key": secret}).status_code

    with Server(tmp_path, role="supervisor") as server:
        page.goto(f"{server.url}/#/cluster")
        expect(page.get_by_role("main")).to_contain_text("No worker has joined")
        visit(page, "Keys")
        admin = create_key(page, "ada")
        assert server.get("/v1/models").status_code == 401

        button(page, "Sign out").click()
        assert page.evaluate("localStorage.getItem('xinf.key')") is None
        sign_in(page, "a guess")
        expect(page.get_by_role("alert")).to_have_text("That key is unknown or revoked.")
        tab.forgive_refusal(401)
        sign_in(page, admin)
        app = create_key(page, "app")
        assert status_with(app) == 200

        page.reload()
        entry = page.get_by_role("listitem", name="app")
        expect(entry).to_contain_text("inference")
        expect_to_fit_a_phone(page)
        button(entry, "Revoke").click()
        confirm(page, "Revoke")
        expect(entry).to_contain_text("revoked")
        assert (status_with(app), status_with(admin)) == (401, 200)
        page.close()  # or it would poll a server that is gone
