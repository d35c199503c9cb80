"""Each template here is a few lines that have one habit of the real ones."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.model.parsing.replies import CLOCK, TOOLS, WEATHER, Reply, parts_of
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Message, Tool, ToolCall
from xinf.model.llm.generation import OneOf, OutputFormat
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec

SYSTEM, USER = Message("system", "Be brief."), Message("user", "Rain?")
CALLS = (ToolCall("call_1", "get_weather", '{"city":"Oslo"}'), ToolCall("call_2", "get_time", ""))
CALLING = Message("assistant", "", tool_calls=CALLS)
RESULTS = tuple(Message("tool", f"R{n}", tool_call_id=f"call_{n}") for n in (1, 2))
ROUND = (USER, CALLING, *RESULTS)

HERMES = '{# <tool_call>{"name", "arguments"} #}'
LISTING = (
    "{% for t in tools or [] %}({{ t.function.name }}: {{ t.function.description }}){% endfor %}"
)
TURN = "[{{ m.role }}]{{ m.content }}"
CALL = "<{{ c.function.name }} {{ c.function.arguments | tojson }}>"


def template(turn=TURN, call="", before="", after=""):
    calls = f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
    prompt = f"{{% if add_generation_prompt %}}[assistant]{after}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{turn}{calls}{{% endfor %}}{prompt}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


class Letters:
    """A vocabulary of characters, and of special tokens that it never has to encode."""

    stop_token_ids = frozenset()

    def __init__(self, templates, specials):
        self.chat_templates = templates
        self.template_tokens = {"bos_token": "^"}
        self.special_tokens = {text: n for n, text in enumerate(specials)}

    def encode(self, text, add_special_tokens):
        return list(map(ord, text))


def tokenizer(default, tool_use=None, specials=(), **spec):
    templates = {"default": default} | ({"tool_use": tool_use} if tool_use else {})
    return Tokenizer(Letters(templates, specials), ModelSpec("m", Path(), **spec))


def render(text, *messages, **chat):
    return tokenizer(text).render(Chat(messages, **chat))


def answer(tokenizer, chat, text):
    plan = tokenizer.prepare(chat, 9999).plan
    return Reply().add(parts_of(plan.new_parser(), [text]))


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (CALL, '{"city": "Oslo"}'),
        ("<{{ c.function.name + ' ' + c.function.arguments }}>", '{"city":"Oslo"}'),
        ("<{{ c.function.name }} {{ c.function.arguments }}>", '{"city":"Oslo"}'),
    ],
)
def test_arguments_reach_a_template_in_the_form_that_it_expects(call, arguments):
    assert render(template(call=call, before=HERMES + LISTING), *ROUND, tools=(WEATHER,)) == (
        f"(get_weather: The forecast.)[user]Rain?[assistant]<get_weather {arguments}>"
        "<get_time {}>[tool]R1[tool]R2[assistant]"
    )


def test_a_models_own_broken_call_can_be_sent_back():
    broken = Message("assistant", "", tool_calls=(ToolCall("a", "f", '{"city": "Os'),))
    text = render(template(call=CALL, before=HERMES), USER, broken)
    assert r'<f {"unparsed": "{\"city\": \"Os"}>' in text


def test_a_template_that_takes_one_call_at_a_time_gets_each_with_its_result():
    text = template(TURN + refuse("m.tool_calls | length > 1"), CALL, HERMES)
    assert render(text, USER, CALLING, *reversed(RESULTS)) == (
        "[user]Rain?[assistant]<get_time {}>[tool]R2"
        '[assistant]<get_weather {"city": "Oslo"}>[tool]R1[assistant]'
    )


@pytest.mark.parametrize("ids", [("call_1", "toolu_2"), ("", ""), ("abcDEF123", "x")])
def test_mistral_gets_ids_of_nine_characters_that_still_pair_up(ids):
    turn = "{% if m.role == 'tool' %}{{ m.content }} {{ m.tool_call_id }} {% endif %}"
    call = refuse("c.id | length != 9") + "{{ c.function.arguments | tojson }} {{ c.id }} "
    calls = tuple(ToolCall(call_id, "f", "{}") for call_id in ids)
    results = [Message("tool", "R", tool_call_id=call_id or None) for call_id in ids]
    text = template(turn, call, before="{# [TOOL_CALLS] #}")
    words = render(text, USER, Message("assistant", "", tool_calls=calls), *results).split()
    first, second, *answered = words[1::2]
    assert first != second
    assert answered == [first, second]


def test_glm4_gets_calls_as_metadata_and_results_as_observations():
    turn = (
        "{% for t in m['tools'] %}({{ t.function.description }}){% endfor %}"
        "{% if m.content %}[{{ m.role }}]{{ m.metadata }}|{{ m.content }}{% endif %}"
    )
    assert render(template(turn, before="[gMASK]<sop>"), *ROUND, tools=(WEATHER,)) == (
        '[gMASK]<sop>(The forecast.)[user]|Rain?[assistant]get_weather|{"city": "Oslo"}'
        "[assistant]get_time|{}[observation]|R1[observation]|R2[assistant]"
    )


def test_a_template_without_tools_gets_them_and_their_calls_as_text():
    text = render(template(), SYSTEM, *ROUND, tools=TOOLS)
    system, rest = text.split("[user]", 1)
    assert system.startswith("[system]Be brief.\n\n")
    assert '"name": "get_weather", "description": "The forecast.", "parameters": {"type"' in system
    assert '<tool_call>\n{"name": "tool_name"' in system
    assert rest == (
        'Rain?[assistant]<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n'
        '</tool_call>\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
        "[user]<tool_response>\nR1\n</tool_response>\n\n<tool_response>\nR2\n</tool_response>"
        "[assistant]"
    )


def test_a_template_with_tools_in_an_unknown_format_gets_the_generic_prompt():
    text = render(template(call=CALL, before=LISTING), *ROUND, tools=TOOLS)
    assert text == render(template(), *ROUND, tools=TOOLS)


def test_the_generic_prompt_teaches_the_format_that_the_spec_names():
    model, chat = tokenizer(template(), tool_parser="glm4"), Chat((USER,), TOOLS)
    assert 'tool_name\n{"parameter_name": "value"}' in model.render(chat)
    assert answer(model, chat, "get_time\n{}").decoded == [("get_time", {})]


def test_the_tool_use_template_is_for_requests_with_tools():
    model = tokenizer("plain", tool_use=HERMES + LISTING)
    assert model.render(Chat((USER,))) == "plain"
    assert model.render(Chat((USER,), (WEATHER,))) == "(get_weather: The forecast.)"


def test_tool_choice_none_hides_the_tools_and_reads_no_calls():
    model = tokenizer(template(call=CALL, before=HERMES + LISTING))
    chat = Chat(ROUND, TOOLS, tool_choice="none")
    assert model.render(chat).startswith("[user]Rain?[assistant]<get_weather")
    call = '<tool_call>{"name": "get_time"}</tool_call>'
    assert answer(model, chat, call) == Reply(call)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (TURN, "[system]Be brief.[user]Rain?[assistant]No.[system]Shout.[user]Rain?"),
        (
            TURN + refuse("m.role == 'system' and not loop.first"),
            "[system]Be brief.[user]Rain?[assistant]No.[user]Shout.\n\nRain?",
        ),
        (
            TURN + refuse("m.role == 'system'"),
            "[user]Be brief.\n\nRain?[assistant]No.[user]Shout.\n\nRain?",
        ),
        (
            f"{{% if m.role != 'system' %}}{TURN}{{% endif %}}",
            "[user]Be brief.\n\nRain?[assistant]No.[user]Shout.\n\nRain?",
        ),
    ],
)
def test_a_system_message_that_a_template_refuses_or_drops_is_said_by_the_user(turn, expected):
    messages = SYSTEM, USER, Message("assistant", "No."), Message("system", "Shout."), USER
    assert render(template(turn), *messages) == f"{expected}[assistant]"


def test_earlier_reasoning_and_variables_reach_the_template():
    text = template("{{ m.reasoning_content }}|{{ m.content }}", before="{{ bos_token + mood }}")
    earlier = Message("assistant", "No.", reasoning="Hm.")
    assert render(text, earlier, template_variables={"mood": "glad"}) == "^gladHm.|No.[assistant]"


SWITCHED = "{% if enable_thinking is false %}<think></think>{% endif %}"
SPELLED_OTHERWISE = "{{ '<think>' if thinking else '</think>' }}"


@pytest.mark.parametrize(
    ("after", "launch", "variables", "end", "reasoning"),
    [
        (SWITCHED, None, {}, "", "Hm."),
        (SWITCHED, False, {}, "<think></think>", ""),
        (SWITCHED, False, {"enable_thinking": True}, "", "Hm."),
        (SWITCHED, True, {"reasoning_effort": "none"}, "<think></think>", ""),
        (SPELLED_OTHERWISE, None, {}, "</think>", ""),
        (SPELLED_OTHERWISE, None, {"enable_thinking": True}, "<think>", "Hm."),
        (SPELLED_OTHERWISE, False, {"thinking": True}, "<think>", "Hm."),
        ("<think>\n", None, {}, "<think>\n", "Hm."),
        ("<think>\n", False, {}, "<think>\n\n</think>\n\n", ""),
        ("{# </think> #}", False, {}, "<think>\n\n</think>\n\n", ""),
    ],
)
def test_thinking_follows_the_request_and_then_the_launch(after, launch, variables, end, reasoning):
    model = tokenizer(template(after=after), enable_thinking=launch)
    chat = Chat((USER,), template_variables=variables)
    assert model.render(chat) == f"[user]Rain?[assistant]{end}"
    opening = "" if end else "<think>"
    assert answer(model, chat, f"{opening}Hm.</think>No.").reasoning == reasoning


def test_a_specs_reasoning_tags_replace_the_templates():
    model = tokenizer(template(before="{# </think> #}"), reasoning_tags=("((", "))"))
    assert answer(model, Chat((USER,)), "((Hm.))No.") == Reply("No.", "Hm.")


@pytest.mark.parametrize(
    ("begun", "reply"), [("It", Reply("a</think>b")), ("<think>It", Reply("b", "a"))]
)
def test_the_last_message_can_be_continued(begun, reply):
    model = tokenizer(template(TURN + "[end]", after="<think>"))
    chat = Chat((USER, Message("assistant", begun)), continue_final_message=True)
    assert model.render(chat) == f"[user]Rain?[end][assistant]{begun}"
    assert answer(model, chat, "a</think>b") == reply


def test_abilities_follow_the_template():
    assert tokenizer("").abilities == ("generate",)
    assert tokenizer(template()).abilities == ("generate", "chat", "tools")
    assert tokenizer(template(after="<think>")).abilities[-1] == "reasoning"


def test_special_tokens_are_visible_only_while_a_parser_needs_them():
    model = tokenizer("[TOOL_CALLS] [/THINK]!", specials=["</s>", "[TOOL_CALLS]", "[/THINK]"])
    visible = [
        model.prepare(Chat((USER,), tools), 999).plan.visible_tokens for tools in ((), TOOLS)
    ]
    assert visible == [{2: "[/THINK]"}, {1: "[TOOL_CALLS]", 2: "[/THINK]"}]


def test_harmony_stops_at_a_call_and_can_skip_its_analysis():
    model = tokenizer("{# <|channel|><|message|> #}<|start|>assistant", specials=["<|call|>"])
    chat = Chat((USER,), template_variables={"enable_thinking": False})
    assert model.stop_token_ids == {0}
    assert model.render(chat).endswith("analysis<|message|><|end|><|start|>assistant")
    assert answer(model, chat, "<|channel|>final<|message|>No.") == Reply("No.")


@pytest.mark.parametrize(
    ("chat", "is_constrained"),
    [
        (Chat((USER,), TOOLS), False),
        (Chat((USER,), TOOLS, "required"), True),
        (Chat((USER,), TOOLS, CLOCK), True),
        (Chat((USER,), (replace(WEATHER, strict=True),)), True),
        (Chat((USER,), (replace(WEATHER, strict=True),), "none"), False),
    ],
)
def test_only_a_forced_or_strict_tool_needs_a_grammar(chat, is_constrained):
    plan = tokenizer(template()).prepare(chat, 9999).plan
    assert (plan.grammar is not None) == is_constrained


@pytest.mark.parametrize(
    ("chat", "param"),
    [
        (Chat((USER,), template_variables={"messages": []}), "chat_template_kwargs"),
        (Chat((USER,), template_variables={"chat_template": "x"}), "chat_template_kwargs"),
        (Chat((USER,), template_variables={"bos_token": "x"}), "chat_template_kwargs"),
        (Chat((USER,), template_variables={"enable_thinking": "no"}), "chat_template_kwargs"),
        (Chat((USER,), (Tool('a"b'),)), "tools"),
        (Chat((USER,), (CLOCK, CLOCK)), "tools"),
        (Chat((USER,), (Tool("f", parameters={"type": "string"}),)), "tools"),
        (Chat((USER,), tool_choice="required"), "tool_choice"),
        (Chat((USER,), (WEATHER,), CLOCK), "tool_choice"),
        (Chat((USER, Message("assistant", "y")), continue_final_message=True), "guided_choice"),
    ],
)
def test_a_chat_that_cannot_be_honoured_names_its_field(chat, param):
    format = OutputFormat(OneOf(("yes",)), "guided_choice")
    with pytest.raises(InvalidRequestError) as refusal:
        tokenizer(template()).prepare(chat, 9999, format)
    assert refusal.value.param == param
