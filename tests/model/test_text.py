"""Incremental decoding and stop strings, against doing the same to the whole text at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from xinf.model.llm.deltas import Reasoning, Text, coalesce
from xinf.model.llm.detokenizer import Detokenizer
from xinf.model.llm.stops import StopMatcher

TEXT = "Naïve  café: 你好，世界 🌍👩‍👩‍👧 the end"  # noqa: RUF001


@pytest.fixture(scope="module")
def byte_level(smol_folder):
    return Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: it spells rare characters as bytes, and drops a leading space."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁theadn") + ["▁t", "▁e"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("▁", "e")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def pieces_of(tokenizer, ids, continuing=()):
    detokenizer = Detokenizer(tokenizer.decode, continuing)
    return [detokenizer.push(token) for token in ids] + [detokenizer.held_text()]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_no_piece_holds_half_a_character(kind, request):
    tokenizer = request.getfixturevalue(kind)
    assert "".join(pieces_of(tokenizer, tokenizer.encode(TEXT).ids)) == TEXT


def test_random_tokens_decode_as_they_would_all_at_once(byte_level):
    rng = random.Random(0)
    for _ in range(500):  # the low ids are special tokens and single bytes
        ids = [rng.randrange(rng.choice([260, 49152])) for _ in range(rng.randrange(30))]
        assert "".join(pieces_of(byte_level, ids)) == byte_level.decode(ids)


def test_a_completion_keeps_its_leading_space(sentencepiece):
    prompt = sentencepiece.encode("the 世界").ids
    rest = sentencepiece.encode("the 世界 end").ids[len(prompt) :]
    assert "".join(pieces_of(sentencepiece, rest, continuing=prompt)) == " end"


def test_a_special_token_does_not_swallow_the_next_space(sentencepiece):
    first, second = sentencepiece.encode("the").ids, sentencepiece.encode("end").ids
    ids = [*first, sentencepiece.token_to_id("<s>"), *second]
    assert "".join(pieces_of(sentencepiece, ids)) == "the end"


def test_a_special_token_can_be_kept_visible(sentencepiece):
    special = sentencepiece.token_to_id("<s>")
    detokenizer = Detokenizer(sentencepiece.decode, visible={special: "<s>"})
    ids = [*sentencepiece.encode("the").ids, special, *sentencepiece.encode("end").ids]
    assert "".join(map(detokenizer.push, ids)) == "the<s> end"


def test_deltas_join_within_their_choice_however_they_are_batched():
    deltas = [(0, Text("a")), (1, Text("x")), (0, Text("b")), (0, Reasoning("c")), (0, Text("d"))]
    deltas += [(1, Text("y")), (0, Text("e"))]
    for cut in range(len(deltas)):
        joined = []
        coalesce(joined, deltas[:cut])
        coalesce(joined, deltas[cut:])
        assert joined == [(0, Text("ab")), (1, Text("xy")), (0, Reasoning("c")), (0, Text("de"))]


def test_stops_give_the_same_text_however_it_is_split():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(5) for _ in range(3)], [word(4) for _ in range(6)]
        whole = expected = "".join(pieces)
        for end in range(len(whole), 0, -1):
            if matches := [stop for stop in stops if whole[:end].endswith(stop)]:
                expected = whole[: end - max(map(len, matches))]

        matcher, sent = StopMatcher(stops), ""
        for piece in pieces:
            if not matcher.matched:
                sent += matcher.push(piece)
        assert sent + matcher.held == expected


def test_only_what_could_start_a_stop_is_held_back():
    matcher = StopMatcher(["</end>"])
    assert [matcher.push(piece) for piece in ["a <", "/e", "x <b"]] == ["a ", "", "</ex <b"]
