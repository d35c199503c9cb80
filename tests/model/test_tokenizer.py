from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.catalog import builtin_families
from xinf.model.llm.generation import Message
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.resolve import resolve
from xinf.protocol.management import LaunchRequest

HELLO = [Message("user", "Hello")]
SPEC = resolve(LaunchRequest(model_name="smollm2-instruct"), builtin_families())


def test_a_family_without_a_template_uses_the_tokenizers_own(smol_folder):
    assert SPEC.chat_template is None
    expected = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True
    )
    assert list(Tokenizer(smol_folder, SPEC).encode(HELLO, 2048)) == expected["input_ids"]


def test_a_familys_template_and_stop_tokens_are_used(smol_folder):
    spec = replace(SPEC, chat_template="Q: {{ messages[0].content }}", stop_token_ids={7})
    tokenizer = Tokenizer(smol_folder, spec)
    assert tokenizer.decode(list(tokenizer.encode(HELLO, 2048))) == "Q: Hello"
    assert tokenizer.stop_token_ids == {2, 7}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_a_400(smol_folder, template, cause):
    tokenizer = Tokenizer(smol_folder, replace(SPEC, chat_template=template))
    with pytest.raises(InvalidRequestError, match=cause):
        tokenizer.encode(HELLO, 2048)


def test_a_huge_prompt_that_fits_is_tokenized_whole(smol_folder):
    assert len(Tokenizer(smol_folder, SPEC).encode(" word" * 150_000, 200_000)) == 150_000


def test_a_folder_without_a_tokenizer_is_refused(smol_folder, tmp_path):
    (tmp_path / "config.json").symlink_to(smol_folder / "config.json")
    with pytest.raises(LaunchError, match="tokenizer"):
        Tokenizer(tmp_path, SPEC)
