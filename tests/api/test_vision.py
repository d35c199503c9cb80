"""SmolVLM through the real SDKs and the CLI. An image takes seconds, so the tests share two."""

import anthropic
import openai
import pytest

from tests.cli.commands import complaint, output
from tests.pictures import SMOLVLM, asking, data_url, disc, in_base64, saved

QUESTION = "What colour is the circle?"
RED, BLUE = disc("red"), disc("blue")
LENGTH = 6


@pytest.fixture(scope="module")
def seeing(server):
    uid = server.launch(SMOLVLM, model_uid="seeing", context_length=1024, image_detail="low")
    yield uid
    server.delete(f"/v1/models/{uid}")


@pytest.fixture
def client(server):
    with server.openai() as sdk:
        yield sdk


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def stock():
    """The prompt's tokens and the greedy reply, for the red circle."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[RED], do_image_splitting=False, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    [tokens] = model.generate(**inputs, max_new_tokens=LENGTH, do_sample=False)
    [prompt] = inputs["input_ids"].tolist()
    return prompt, processor.decode(tokens[len(prompt) :], skip_special_tokens=True).strip()


def chat(client, uid, messages):
    return client.chat.completions.create(
        model=uid, messages=messages, temperature=0, max_tokens=LENGTH
    )


def block(picture):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(picture)}
    return {"type": "image", "source": source}


def tokens_of(server, uid, messages):
    return server.post("/v1/tokenize", {"model": uid, "messages": messages}).json()["tokens"]


def test_a_chat_equals_stock_generate(server, client, seeing, stock):
    prompt, text = stock
    reply = chat(client, seeing, asking(RED, QUESTION))
    assert reply.choices[0].message.content.strip() == text
    assert "red" in text.lower()
    assert reply.usage.prompt_tokens == len(prompt)
    assert tokens_of(server, seeing, asking(RED, QUESTION)) == prompt
    assert "vision" in server.get(f"/v1/models/{seeing}").json()["model_ability"]


def test_another_image_behind_the_same_tokens_gets_its_own_answer(client, seeing):
    red, blue = (chat(client, seeing, asking(each, QUESTION)) for each in (RED, BLUE))
    assert "red" in red.choices[0].message.content.lower()
    assert "blue" in blue.choices[0].message.content.lower()


def test_a_response_equals_stock_generate_and_its_sequel_keeps_the_image(client, seeing, stock):
    prompt, text = stock
    image = {"type": "input_image", "image_url": data_url(RED), "detail": "auto"}
    asked = [{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]
    fields = {"model": seeing, "temperature": 0, "max_output_tokens": LENGTH}
    first = client.responses.create(input=asked, **fields)
    assert (first.output_text.strip(), first.usage.input_tokens) == (text, len(prompt))
    second = client.responses.create(input="Sure?", previous_response_id=first.id, **fields)
    assert second.usage.input_tokens > len(prompt)
    assert second.usage.input_tokens_details.cached_tokens >= 64  # the image's


def test_a_streamed_message_equals_stock_generate(claude, seeing, stock):
    prompt, text = stock
    messages = [{"role": "user", "content": [block(RED), {"type": "text", "text": QUESTION}]}]
    fields = {"max_tokens": LENGTH, "extra_body": {"temperature": 0}}
    with claude.messages.stream(model=seeing, messages=messages, **fields) as stream:
        assert stream.get_final_text().strip() == text
    assert claude.messages.count_tokens(model=seeing, messages=messages).input_tokens == len(prompt)


def test_the_chat_command_shows_a_model_an_image(smol, seeing, tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_HOME", str(tmp_path))
    monkeypatch.setenv("XINF_ENDPOINT", smol.url)
    BLUE.save(picture := tmp_path / "a disc", "BMP")  # the same pixels, so no third encoding
    question = QUESTION, "--temperature", 0, "--max-tokens", LENGTH
    assert "blue" in output("chat", seeing, *question, "--image", picture).lower()
    assert "image" in complaint("chat", "smol", *question, "--image", picture)
    assert "No such file" in complaint("chat", seeing, *question, "--image", tmp_path / "none")


def test_an_image_in_a_tools_result_is_part_of_the_prompt(claude, seeing):
    def count(*content):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)}
        turns = zip(("user", "assistant", "user"), ("Look.", [call], [result]), strict=True)
        messages = [{"role": role, "content": said} for role, said in turns]
        return claude.messages.count_tokens(model=seeing, messages=messages).input_tokens

    assert count(block(RED), block(BLUE)) - count(block(RED)) >= 64
    assert count(block(RED)) - count() >= 64


def test_images_lie_where_they_were_put_even_beside_a_spelled_placeholder(server, seeing):
    tokens = tokens_of(server, seeing, asking("An <image> tag", RED, "then", BLUE, "end"))
    text = server.post("/v1/detokenize", {"model": seeing, "tokens": tokens}).json()["prompt"]
    edge = "<fake_token_around_image>"
    text = text.replace(f"{edge}<global-img>{'<image>' * 64}{edge}", "*")
    assert "User: An <\u200bimage> tag*then*end<end_of_utterance>" in text


def test_a_corrupt_image_gets_a_400_and_harms_no_other_request(client, seeing, stock):
    fields = {"model": seeing, "temperature": 0, "max_tokens": LENGTH, "stream": True}
    with client.chat.completions.create(messages=asking(RED, QUESTION), **fields) as other:
        with pytest.raises(openai.BadRequestError, match="damaged") as refusal:
            client.chat.completions.create(messages=asking(RED, saved(RED)[:300]), **fields)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in other)
    assert refusal.value.param == "messages[0].content[1].image_url"
    assert text.strip() == stock[1]


def test_a_phones_photo_is_not_too_large_a_body(server, seeing, stock):
    photo = saved(RED, "JPEG") + bytes(12 * 2**20)
    assert tokens_of(server, seeing, asking(photo, QUESTION)) == stock[0]


def test_a_url_is_refused_with_the_setting_that_allows_it(server, claude, seeing):
    image = {"type": "image", "source": {"type": "url", "url": f"{server.url}/health"}}
    with pytest.raises(anthropic.BadRequestError, match=r"content\[0\]\.source: .*XINF_FETCH_IM"):
        claude.messages.count_tokens(model=seeing, messages=[{"role": "user", "content": [image]}])


@pytest.mark.parametrize(("role", "problem"), [("user", '"vision"'), ("system", "role system")])
def test_an_image_that_no_model_will_see_is_refused_by_its_field(smol, client, role, problem):
    with pytest.raises(openai.BadRequestError, match=problem) as refusal:
        chat(client, "smol", [asking("Hi", RED)[0] | {"role": role}])
    assert refusal.value.param == "messages[0].content[1].image_url"
