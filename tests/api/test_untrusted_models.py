"""A model's code runs only if the operator allows it, and its template only in a sandbox."""

import pytest

from tests.api.tiny import write_model_with_code, write_tokenizer
from tests.servers import Server, wait_until
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Message
from xinf.model.llm.stock_vocabulary import StockVocabulary
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "the code ran"


@pytest.fixture
def folder(tmp_path, mark):
    return write_model_with_code(tmp_path / "homemade", mark)


def test_a_caller_cannot_turn_remote_code_on(server, folder, mark):
    reply = server.post("/v1/models", {"model_name": str(folder), "trust_remote_code": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "trust_remote_code")
    assert "XINF_ALLOW_REMOTE_CODE=1" in reply.json()["detail"]
    assert not mark.exists()


def test_remote_code_runs_only_while_the_operator_and_the_launch_both_allow_it(
    tmp_path, folder, mark
):
    modules = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with Server(tmp_path / "home", modules | {"XINF_ALLOW_REMOTE_CODE": "1"}) as server:
        assert "trust_remote_code" in server.post("/v1/models", {"model_name": str(folder)}).text
        assert not mark.exists()
        server.launch(folder, model_uid="m", trust_remote_code=True, context_length=64)
        body = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
        usage = server.post("/v1/chat/completions", body).json()["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (7, 2)

    mark.unlink()
    with Server(tmp_path / "home", modules) as server:
        wait_until(
            lambda: "XINF_ALLOW_REMOTE_CODE" in server.get("/v1/models/m/progress").text,
            "the stored launch is refused",
        )
        assert not mark.exists()


def _tokenizer(folder):
    return Tokenizer(StockVocabulary(folder), ModelSpec("m", folder))


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ messages.append(1) }}",
        "{% include 'tokenizer.json' %}",
    ],
)
def test_a_template_cannot_reach_python_or_files(tmp_path, template):
    tokenizer = _tokenizer(write_tokenizer(tmp_path, template))
    with pytest.raises(InvalidRequestError, match=r"unsafe|no loader"):
        tokenizer.encode(Chat((Message("user", "a"),)), 64)


def test_a_message_is_never_rendered_as_a_template(tmp_path):
    tokenizer = _tokenizer(write_tokenizer(tmp_path))
    assert len(tokenizer.encode(Chat((Message("user", "{{ 'a ' * 50 }}"),)), 64)) == 6
