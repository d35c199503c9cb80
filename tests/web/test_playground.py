"""The playground in Chromium, on the shared server and its real models."""

import re

import pytest
from playwright.sync_api import expect

from tests.encoders import encoders  # noqa: F401
from tests.pictures import SMOLVLM, disc
from tests.servers import wait_until
from tests.web.playground import MARKUP, Playground
from tests.web.tab import PATIENCE_MS

COUNTED = ", ".join(map(str, range(1, 16)))
DRAW_SLOWLY = """pane => {
    const dawdle = () => { for (const end = Date.now() + 150; Date.now() < end; ); };
    new MutationObserver(dawdle).observe(pane, { childList: true, subtree: true });
}"""


@pytest.fixture
def other_page(browser):
    """A visitor who will leave in mid-reply, which Gradio may log as a broken connection."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture(scope="module")
def vlm(server):
    yield server.launch(SMOLVLM, model_uid="playground-vlm", context_length=512)
    server.delete("/v1/models/playground-vlm")


def start_endless_reply(playground):
    playground.field("Max tokens").fill("")
    playground.say("Count from 1 to 5000: 1, 2, 3, 4, 5, 6, 7, 8,")
    expect(playground.replies).to_contain_text(COUNTED)


def count_aborts(server):
    metrics = server.get("/metrics").text
    return float(re.search(r'xinf_requests_total{model="smol",reason="abort"} (.+)', metrics)[1])


def message(role, content):
    return {"role": role, "content": content}


def test_a_conversation_gets_the_apis_replies_for_its_history_and_settings(smol, tab):
    playground = Playground(tab.page, smol, "smol")
    playground.field("System prompt").fill("You are a pirate.")
    playground.field("Max tokens").fill("8")
    messages = [message("system", "You are a pirate.")]
    for turn, question in enumerate(["Who are you?", "Tell me a long story about that."]):
        playground.say(question)
        expect(playground.facts).to_have_count(turn + 1)
        messages.append(message("user", question))
        body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 8}
        reply = smol.post("/v1/chat/completions", body).json()
        messages.append(message("assistant", reply["choices"][0]["message"]["content"]))
        assert playground.replies.last.inner_text().split() == messages[-1]["content"].split()
    expect(playground.facts.last).to_contain_text("8 tokensCut off at the token limit")

    playground.button("New conversation").click()
    expect(playground.replies).to_have_count(0)
    playground.field("Max tokens").fill("-1")
    playground.say("Hello")
    expect(playground.problems).to_contain_text("max_tokens")


def test_stop_works_on_a_slow_device_while_another_visitors_reply_streams_on(smol, tab, other_page):
    first, second = Playground(tab.page, smol, "smol"), Playground(other_page, smol, "smol")
    first.panel.get_by_role("log").evaluate(DRAW_SLOWLY)
    aborts = count_aborts(smol)
    for playground in second, first:
        start_endless_reply(playground)
    first.box.press("Tab")
    first.page.keyboard.press("Enter")
    expect(first.facts).to_contain_text("Stopped")
    expect(first.replies).to_contain_text(COUNTED)
    expect(first.box).to_be_focused()
    wait_until(lambda: count_aborts(smol) == aborts + 1, "the engine drops the request")

    expect(second.replies).not_to_have_text(second.replies.inner_text())
    expect(second.button("Stop")).to_be_visible()
    second.page.close()
    wait_until(lambda: count_aborts(smol) == aborts + 2, "leaving ends the other request")


def test_markup_in_a_message_or_a_reply_is_shown_as_text(smol, tab):
    playground = Playground(tab.page, smol, "smol")
    playground.say(f"Repeat exactly: {MARKUP}")
    expect(playground.facts).to_be_visible()
    expect(playground.replies).to_have_text(MARKUP)
    expect(playground.panel.get_by_text(f"Repeat exactly: {MARKUP}")).to_be_visible()
    expect(playground.page.locator("img[src=x]")).to_have_count(0)


def test_a_vision_model_sees_an_attached_image(server, vlm, tab):
    playground = Playground(tab.page, server, vlm)
    playground.choose("low")
    playground.add_image(disc("green"))
    playground.say("What colour is the circle? Answer in one word.")
    expect(playground.replies).to_contain_text("green", ignore_case=True)
    expect(playground.facts).to_be_visible()
    expect(playground.panel.locator(".x-image")).to_have_js_property("naturalWidth", 256)


def test_two_models_answer_side_by_side_with_their_speeds(smol, vlm, tab):
    playground = Playground(tab.page, smol, "smol")
    playground.page.get_by_role("tab", name="Compare").press("Enter")
    playground.pick("Model B", vlm)
    playground.field("Max tokens").fill("40")
    playground.say("Write a very long story.")
    speeds = [rf"^{uid}[\d.,]+ tokens/s.+ to first token" for uid in ("smol", vlm)]
    expect(playground.facts).to_have_text([re.compile(each) for each in speeds])
    left, right = (pane.bounding_box() for pane in playground.panel.get_by_role("log").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]


@pytest.mark.usefixtures("encoders")
def test_embeddings_show_the_cosines_of_the_apis_vectors(server, tab):
    texts = ["A cat sleeps.", "The kitten is napping.", MARKUP + " {{7*7}} ${7*7}"]
    playground = Playground(tab.page, server, "mini")
    playground.field("Texts").fill("\n".join(texts))
    playground.button("Embed").click()
    rows = playground.rows("Cosine similarity")
    reply = server.post("/v1/embeddings", {"model": "mini", "input": texts}).json()
    vectors = [each["embedding"] for each in reply["data"]]
    cosines = [sum(a * b for a, b in zip(vectors[0], v, strict=True)) for v in vectors]
    assert [row[1] for row in rows] == texts
    assert [float(cell) for cell in rows[0][2:]] == pytest.approx(cosines, abs=1e-3)
    expect(playground.facts).to_contain_text("384 dimensions")


@pytest.mark.usefixtures("encoders")
def test_rerank_puts_the_answer_first_and_fits_a_phone(server, tab):
    tab.page.set_viewport_size({"width": 390, "height": 800})
    playground = Playground(tab.page, server, "marco")
    playground.field("Query").fill("What is the capital of France?")
    playground.field("Documents").fill("Bananas are yellow.\nParis is the capital of France.")
    playground.button("Rank").click()
    documents = [row[1] for row in playground.rows("Best first")]
    assert documents == ["Paris is the capital of France.", "Bananas are yellow."]
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 390
