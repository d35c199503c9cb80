import json

import pytest

from tests.cli.commands import on_terminal, output, xinf
from tests.client.clients import OK, answering
from xinf.cli.terminal import printable

GREEDY = ("--temperature", 0, "--max-tokens", 12)


@pytest.fixture
def expected(served):
    """What OpenAI's SDK gets for the same messages, as the command should print it."""
    with served.openai() as sdk:

        def reply(*turns):
            messages = [{"role": role, "content": content} for role, content in turns]
            request = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 12}
            return sdk.chat.completions.create(**request).choices[0].message.content

        yield reply


def as_line(text):
    return text.removesuffix("\n") + "\n"


def test_chat_prints_only_the_reply_to_an_argument_or_a_pipe(expected):
    reply = as_line(expected(("system", "Be brief."), ("user", "Name a\ncolour.")))
    flags = ("--system", "Be brief.", *GREEDY)
    assert output("chat", "smol", "Name a\ncolour.", *flags) == reply
    assert output("chat", "--model-uid", "smol", *flags, stdin="Name a\ncolour.\n") == reply


def test_generate_prints_the_continuation_with_its_brackets_intact(served):
    prompt = "[bold]one[/bold] [bold]two[/bold] [bold]three[/bold]"
    body = {"model": "smol", "prompt": prompt, "temperature": 0, "max_tokens": 12}
    text = served.post("/v1/completions", body).json()["choices"][0]["text"]
    assert "[bold]" in text
    assert output("generate", "smol", prompt, *GREEDY) == as_line(text)


def test_control_characters_are_spelled_out_and_text_is_left_alone():
    assert printable("\x1b]0;title\x07\x9b2J\r\n\té🙂") == "\\x1b]0;title\\x07\\x9b2J\n\té🙂"


def test_a_conversation_remembers_its_turns_until_it_is_cleared(expected):
    name, question = ("user", "My name is Ada."), ("user", "What is my name?")
    greeting = expected(name)
    with on_terminal("chat", "smol", *GREEDY) as terminal:

        def say(line):
            terminal.type(line + "\n")
            terminal.read_until(line + "\r\n")
            return terminal.read_until("> ")

        terminal.read_until("> ")
        assert greeting in say(name[1])
        assert expected(name, ("assistant", greeting), question) in say(question[1])
        say("/clear")
        assert expected(question) in say(question[1])
        terminal.type("\x04")
        assert terminal.process.wait() == 0


def test_ctrl_c_stops_a_reply_and_the_conversation_goes_on(served):
    def generated():
        return served.get("/v1/models/smol/stats").json()["generated_tokens"]

    before = generated()
    with on_terminal("generate", "smol", "--temperature", 0) as terminal:
        terminal.read_until("> ")
        terminal.type("1, 2, 3, 4,\n")
        terminal.read_until("6, 7")
        terminal.type("\x03")
        terminal.read_until("> ")
        assert generated() - before < 2000  # left alone, it counts until the context is full
        terminal.type("a, b, c, d,\n")
        terminal.read_until("f, g")


def test_stream_false_prints_the_same_reply(expected):
    flags = ("--stream", "False", "--temperature", 0, "--max_tokens", 12)
    assert output("chat", "smol", "Hi", *flags) == as_line(expected(("user", "Hi")))


def test_reasoning_goes_to_stderr_and_only_the_answer_to_stdout():
    deltas = [{"reasoning_content": "Two \x1b"}, {"reasoning_content": "twos."}, {"content": "4"}]
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas] + ["[DONE]"]
    stream = "".join(f"data: {event}\n\n" for event in events).encode()
    with answering("ours", OK + b'{"model_ability": ["chat"]}', OK + stream) as (client, _):
        result = xinf("chat", "thinker", "2+2?", "-e", client.base_url)
    assert (result.stdout, result.stderr) == ("4\n", "Two \\x1btwos.\n")
