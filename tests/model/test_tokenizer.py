from dataclasses import replace

import pytest
import tokenizers
from tokenizers import decoders, models, processors
from transformers import AutoTokenizer

from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.llm.chat import Chat, Message
from xinf.model.llm.stock_vocabulary import StockVocabulary
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import HubRepo, ModelSpec

HELLO = Chat((Message("user", "Hello"),))
SPEC = ModelSpec("smol", HubRepo("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="module")
def vocabulary(smol_folder):
    return StockVocabulary(smol_folder)


def test_a_family_without_a_template_uses_the_tokenizers_own(smol_folder, vocabulary):
    expected = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True
    )
    assert list(Tokenizer(vocabulary, SPEC).encode(HELLO, 2048)) == expected["input_ids"]


def test_a_familys_template_and_stop_tokens_are_used(vocabulary):
    spec = replace(SPEC, chat_template="Q: {{ messages[0].content }}", stop_token_ids={7})
    tokenizer = Tokenizer(vocabulary, spec)
    assert vocabulary.decode(list(tokenizer.encode(HELLO, 2048))) == "Q: Hello"
    assert tokenizer.stop_token_ids == {2, 7}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_a_400(vocabulary, template, cause):
    tokenizer = Tokenizer(vocabulary, replace(SPEC, chat_template=template))
    with pytest.raises(InvalidRequestError, match=cause):
        tokenizer.encode(HELLO, 2048)


def test_a_huge_prompt_that_fits_is_tokenized_whole(vocabulary):
    assert len(Tokenizer(vocabulary, SPEC).encode(" word" * 150_000, 200_000)) == 150_000


def test_a_folder_without_a_tokenizer_is_refused(smol_folder, tmp_path):
    (tmp_path / "config.json").symlink_to(smol_folder / "config.json")
    with pytest.raises(LaunchError, match="tokenizer"):
        StockVocabulary(tmp_path)


def test_pieces_spell_a_text_byte_for_byte(smol_folder, vocabulary):
    text = "<|im_start|> Zürich\n\t東京 🙂<|im_end|>"
    pieces = vocabulary.pieces()
    assert len(pieces) == len(AutoTokenizer.from_pretrained(smol_folder))
    assert b"".join(pieces[token] for token in vocabulary.encode(text, False)) == text.encode()


def _save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return StockVocabulary(folder)


@pytest.mark.parametrize(
    ("decoder", "byte"),
    [
        (decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()]), b"\xff"),
        (decoders.Metaspace(), b"<0xFF>"),
    ],
)
def test_pieces_of_sentencepiece_have_their_spaces_and_raw_bytes(tmp_path, decoder, byte):
    words = {"<s>": 0, "▁": 1, "a": 2, "▁a": 3, "<0xFF>": 4}
    tokenizer = tokenizers.Tokenizer(models.BPE(words, [("▁", "a")], byte_fallback=True))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<think>"])
    assert _save(tokenizer, tmp_path).pieces() == [b"<s>", b" ", b"a", b" a", byte, b"<think>"]


@pytest.mark.parametrize(
    ("decoder", "pieces"), [(None, [b" a", b" ##b"]), (decoders.WordPiece(), [b" a", b"b"])]
)
def test_pieces_of_other_tokenizers_are_what_they_add_to_a_text(tmp_path, decoder, pieces):
    tokenizer = tokenizers.Tokenizer(models.WordPiece({"a": 0, "##b": 1}, unk_token="a"))
    tokenizer.decoder = decoder
    assert _save(tokenizer, tmp_path).pieces() == pieces


def test_special_tokens_are_added_to_text_only_on_request(tmp_path):
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"<s>": 0, "a": 1}, unk_token="a"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    spec = replace(SPEC, chat_template="a")
    encode = Tokenizer(_save(tokenizer, tmp_path), spec).encode
    assert (encode("a", 9), encode("a", 9, False), encode(HELLO, 9)) == ((0, 1), (1,), (1,))
