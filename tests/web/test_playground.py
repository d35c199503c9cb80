"""The playground in Chromium, on one server with a real model of every kind."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.api.scripted import ANSWER, THOUGHT, write_scripted_model
from tests.audio.clips import WHISPER, encode, english
from tests.encoders import MODELS
from tests.pictures import SMOLVLM, disc, saved
from tests.servers import SMOL, Server, is_gone, wait_until

ENDLESS = "Count from 1 to 5000: 1, 2, 3, 4, 5, 6, 7, 8,"
MARKUP = "<img src=x onerror=alert(1)>"
THINKER = "tiny:thinker"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """It has an admin key of its own in its environment, and no ffmpeg on its path."""
    folder = tmp_path_factory.mktemp("playground")
    env = {"PATH": str(Path(sys.executable).parent), "OMP_NUM_THREADS": "1"}
    with Server(folder, env, api_key="the-servers-own-secret") as server:
        with ThreadPoolExecutor(7) as pool:
            launches = [
                pool.submit(server.launch, SMOL, model_uid="smol", context_length=8192),
                pool.submit(server.launch, SMOLVLM, model_uid="vlm", context_length=512),
                pool.submit(server.launch, WHISPER, model_uid="whisper"),
                *(pool.submit(server.launch, **MODELS[u], model_uid=u) for u in ("mini", "marco")),
            ]
            server.launch(write_scripted_model(folder / MARKUP), model_uid=THINKER)
        for launch in launches:
            launch.result()
        yield server


@pytest.fixture(scope="module")
def key(host):
    return new_key(host, "visitor")


@pytest.fixture
def visit(host, key, tab):
    """Opens the page at a model, as the console's link does for someone who has signed in."""
    tab.page.context.add_init_script(f"localStorage.setItem('xinf.key', '{key}')")
    return lambda model, page=tab.page: Playground(page, host, model)


class Playground:
    def __init__(self, page, host, model):
        self.page = page
        page.goto(f"{host.url}/playground/?model={model}")
        self.panel = page.get_by_role("tabpanel")  # the one that is shown
        self.box = self.panel.get_by_placeholder("Write a message")
        self.replies = self.panel.locator(".x-markdown")
        self.facts = self.panel.locator(".x-facts")
        self.problems = self.panel.get_by_role("alert")

    def button(self, name):
        return self.panel.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.panel.get_by_label(label).first

    def pick(self, label, model):
        self.panel.get_by_role("combobox", name=label).click()
        self.page.get_by_role("option", name=model).click()

    def choose(self, option):
        self.panel.get_by_role("button", name="More settings").click()
        self.panel.get_by_role("radio", name=option, exact=True).check()

    def add(self, name, media_type, content):
        file = {"name": name, "mimeType": media_type, "buffer": content}
        self.panel.locator("input[type=file]").set_input_files(file)

    def add_image(self, picture):
        self.add("a #1 disc.png", "image/png", saved(picture))
        expect(self.panel.locator(".x-message img")).to_be_visible()

    def say(self, message):
        self.field("Temperature").fill("0")
        self.box.fill(message)
        expect(self.button("Send")).to_be_visible()
        self.box.press("Enter")

    def start_endless_reply(self):
        self.field("Max tokens").fill("")
        self.say(ENDLESS)
        expect(self.replies).to_contain_text("9, 10")

    def rows(self, caption):
        table = self.panel.get_by_role("table", name=caption)
        expect(table).to_be_visible()
        return [row.locator("td").all_inner_texts() for row in table.locator("tbody tr").all()]


def new_key(host, name):
    return host.post("/v1/keys", {"name": name, "role": "inference"}).json()["secret"]


def count_aborts(host):
    metrics = host.get("/metrics").text
    return float(re.search(r'xinf_requests_total{model="smol",reason="abort"} (.+)', metrics)[1])


def message(role, content):
    return {"role": role, "content": content}


def test_a_conversation_gets_the_apis_replies_for_its_history_and_settings(host, visit):
    playground = visit("smol")
    playground.field("System prompt").fill("You are a pirate.")
    playground.field("Max tokens").fill("8")
    messages = [message("system", "You are a pirate.")]
    for turn, question in enumerate(["Who are you?", "Tell me a long story about that."]):
        playground.say(question)
        expect(playground.facts).to_have_count(turn + 1)
        messages.append(message("user", question))
        body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 8}
        reply = host.post("/v1/chat/completions", body).json()
        messages.append(message("assistant", reply["choices"][0]["message"]["content"]))
        assert playground.replies.last.inner_text().split() == messages[-1]["content"].split()
    expect(playground.facts.last).to_contain_text("8 tokensCut off at the token limit")

    playground.button("New conversation").click()
    expect(playground.replies).to_have_count(0)
    playground.field("Max tokens").fill("-1")
    playground.say("Hello")
    expect(playground.problems).to_contain_text("max_tokens")


def test_stop_ends_one_visitors_reply_while_anothers_streams_on(host, visit, tab):
    first, second = visit("smol"), visit("smol", tab.page.context.new_page())
    aborts = count_aborts(host)
    for playground in first, second:
        playground.start_endless_reply()
    first.box.press("Tab")
    first.page.keyboard.press("Enter")
    expect(first.facts).to_contain_text("Stopped")
    expect(first.replies).to_contain_text("9, 10")
    expect(first.box).to_be_focused()
    wait_until(lambda: count_aborts(host) == aborts + 1, "the engine drops the request")

    expect(second.replies).not_to_have_text(second.replies.inner_text())
    expect(second.button("Stop")).to_be_visible()
    second.page.close()
    wait_until(lambda: count_aborts(host) == aborts + 2, "leaving ends the other request")


def test_markup_in_a_message_a_reply_or_a_models_name_is_shown_as_text(visit):
    playground = visit("smol")
    playground.say(f"Repeat exactly: {MARKUP}")
    expect(playground.facts).to_be_visible()
    expect(playground.replies).to_have_text(MARKUP)
    expect(playground.panel.get_by_text(f"Repeat exactly: {MARKUP}")).to_be_visible()

    playground.pick("Model", THINKER)
    playground.add_image(disc("red"))
    playground.say("What is this?")
    expect(playground.problems).to_contain_text(f"{MARKUP} does not support images")
    expect(playground.page.locator("img[src=x]")).to_have_count(0)


def test_reasoning_is_folded_until_the_keyboard_opens_it(visit):
    playground = visit(THINKER)
    playground.choose("on")
    playground.say("What is two and two?")
    expect(playground.facts).to_be_visible()
    expect(playground.replies).to_have_text(ANSWER)
    expect(playground.panel.get_by_text(THOUGHT)).to_be_hidden()
    playground.panel.get_by_role("button", name="Reasoning").press("Enter")
    expect(playground.panel.get_by_text(THOUGHT)).to_be_visible()


def test_a_vision_model_sees_an_attached_image(visit):
    playground = visit("vlm")
    playground.choose("low")
    playground.add_image(disc("green"))
    playground.say("What colour is the circle? Answer in one word.")
    expect(playground.replies).to_contain_text("green", ignore_case=True)
    expect(playground.facts).to_be_visible()
    expect(playground.panel.locator(".x-image")).to_have_js_property("naturalWidth", 256)


def test_two_models_answer_side_by_side_with_their_speeds(visit):
    playground = visit("smol")
    playground.page.get_by_role("tab", name="Compare").press("Enter")
    playground.pick("Model B", "vlm")
    playground.field("Max tokens").fill("40")
    playground.say("Write a very long story.")
    speeds = [rf"^{uid}[\d.,]+ tokens/s.+ to first token" for uid in ("smol", "vlm")]
    expect(playground.facts).to_have_text([re.compile(each) for each in speeds])
    left, right = (pane.bounding_box() for pane in playground.panel.get_by_role("log").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]


def test_embeddings_show_the_cosines_of_the_apis_vectors(host, visit):
    texts = ["A cat sleeps.", "The kitten is napping.", MARKUP + " {{7*7}} ${7*7}"]
    playground = visit("mini")
    playground.field("Texts").fill("\n".join(texts))
    playground.button("Embed").click()
    rows = playground.rows("Cosine similarity")
    reply = host.post("/v1/embeddings", {"model": "mini", "input": texts}).json()
    vectors = [each["embedding"] for each in reply["data"]]
    cosines = [sum(a * b for a, b in zip(vectors[0], v, strict=True)) for v in vectors]
    assert [row[1] for row in rows] == texts
    assert [float(cell) for cell in rows[0][2:]] == pytest.approx(cosines, abs=1e-3)
    expect(playground.facts).to_contain_text("384 dimensions")


def test_rerank_puts_the_answer_first_and_fits_a_phone(visit, tab):
    tab.page.set_viewport_size({"width": 390, "height": 800})
    playground = visit("marco")
    playground.field("Query").fill("What is the capital of France?")
    playground.field("Documents").fill("Bananas are yellow.\nParis is the capital of France.")
    playground.button("Rank").click()
    documents = [row[1] for row in playground.rows("Best first")]
    assert documents == ["Paris is the capital of France.", "Bananas are yellow."]
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 390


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

    secret = new_key(host, "guest")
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


def test_the_server_stops_cleanly_during_a_reply_and_the_page_says_so(host, visit):
    """Keep this last: it ends the server that the others share."""
    playground = visit("smol")
    playground.start_endless_reply()
    children = host.children()
    host.process.send_signal(signal.SIGINT)
    expect(playground.problems).to_have_text("The server was stopped.")
    assert host.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, children)), "its processes have ended")
    assert not re.search("Traceback|ERROR|Warning", host.log), host.log
