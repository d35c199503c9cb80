"""The model with no process around it, held to stock transformers."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.audio.clips import RATE, SPANISH, clip, encode, english, samples_of, silence, words_in
from xinf.errors import InvalidRequestError
from xinf.model.audio.alignment import best_path
from xinf.model.audio.backend import WhisperBackend
from xinf.model.audio.model import WhisperModel
from xinf.model.audio.network import TICK
from xinf.model.audio.task import Transcription
from xinf.model.audio.transcriber import Span, split
from xinf.model.audio.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def model(whisper_folder):
    return WhisperModel(whisper_folder, "cpu", "float32", batch_size=3, max_seconds=600)


@pytest.fixture(scope="module")
def processor(whisper_folder):
    return transformers.WhisperProcessor.from_pretrained(whisper_folder)


@pytest.fixture(scope="module")
def stock(whisper_folder, processor):
    network = transformers.WhisperForConditionalGeneration.from_pretrained(whisper_folder)

    def generate(samples, **arguments):
        inputs = processor(
            samples / 2**15, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
        )
        return network.generate(**inputs, **arguments)

    return generate


@torch.inference_mode()
def step_until(model, jobs, condition):
    while not condition():
        model.step([job for job in jobs if job.result is None])


def transcribe(model, *tasks):
    jobs = [model.prepare(task) for task in tasks]
    step_until(model, jobs, lambda: all(job.result for job in jobs))
    return [job.result for job in jobs]


def test_each_request_in_a_batch_gets_what_stock_generate_gives_it_alone(model, stock, processor):
    spanish, prompt = samples_of("spanish"), "The Village Library, in its Weekly Report"
    cases = [
        (english(5), {"prompt": prompt}, {"prompt_ids": processor.get_prompt_ids(prompt, "pt")}),
        (spanish, {}, {"task": "transcribe"}),
        (english(2), {"language": "German"}, {"language": "de"}),
    ]
    results = transcribe(model, *(Transcription(encode(s), **ours) for s, ours, _ in cases))
    for (samples, _, theirs), result in zip(cases, results, strict=True):
        tokens = stock(samples, return_timestamps=True, **theirs)[0]
        assert result.text == processor.decode(tokens, skip_special_tokens=True).strip()
    assert [result.language for result in results] == ["english", "spanish", "german"]
    assert words_in(results[1].text) == words_in(SPANISH)


def test_words_start_when_stock_generate_says_they_do(model, stock, processor):
    (result,) = transcribe(model, Transcription(encode(english(5)), time_words=True))
    output = stock(english(5), return_token_timestamps=True, language="en")
    pieces = map(processor.decode, output["sequences"][0])
    ends = itertools.pairwise([0, *output["token_timestamps"][0].tolist()])
    theirs = [start for piece, (start, _) in zip(pieces, ends, strict=True) if piece[:1] == " "]
    ours = [word.start for word in result.words]
    assert len(ours) == len(theirs) == 12
    assert np.median(np.abs(np.subtract(ours, theirs))) < 0.05


def test_silence_has_no_words_and_keeps_its_time(model):
    late = np.concatenate([silence(47), english(5), silence(40)])
    nothing, speech = transcribe(
        model, Transcription(encode(silence(61))), Transcription(encode(late), time_words=True)
    )
    assert (nothing.text, nothing.segments, nothing.duration) == ("", (), 61)
    assert words_in(speech.text)[:2] + words_in(speech.text)[-1:] == ["good", "morning", "library"]
    assert speech.words[0].start == pytest.approx(47.2, abs=0.4)
    assert speech.words[-1].end == pytest.approx(51.7, abs=0.4)


def test_a_short_request_passes_a_long_one_and_a_dropped_one_gets_no_more_work(whisper_folder):
    model = WhisperModel(whisper_folder, "cpu", "float32", batch_size=1, max_seconds=600)
    long = model.prepare(Transcription(clip("english")))
    step_until(model, [long], lambda: long.last_turn)
    short = model.prepare(Transcription(encode(english(1))))
    step_until(model, [long, short], lambda: short.result)
    assert long.result is None
    assert 0 < long.prompt_tokens <= 1500  # one window

    step_until(model, [long], lambda: long.last_turn > short.last_turn)
    worked = long.completion_tokens
    assert transcribe(model, Transcription(encode(english(1))))[0] == short.result
    assert long.completion_tokens == worked


def test_poor_text_is_tried_again_warmer_and_the_best_is_kept(model, vocabulary):
    job, temperatures = model.prepare(Transcription(encode(english(1)), language="en")), []
    attempts = [("la " * 60, -0.1), ("one", -3), ("two", -1.5), *[("three", -2)] * 3]
    for text, avg_logprob in attempts:
        window = job.next_window()
        window.tokens = list(vocabulary.context(text)[1:])
        window.logprob = avg_logprob * (len(window.tokens) + 1)
        temperatures.append(window.temperature)
        job.accept(window)
    assert temperatures == [0, 0.2, 0.4, 0.6, 0.8, 1]
    assert [(each.text, each.temperature) for each in job.result.segments] == [(" two", 0.4)]


def test_a_model_that_knows_only_english_says_so(whisper_folder, processor, tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 12, "max_target_positions": 8}
    config = transformers.WhisperConfig(vocab_size=51_864, **sizes)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        shutil.copy(whisper_folder / name, tmp_path)
    model, file = WhisperModel(tmp_path, "cpu", "float32", 1, 600), encode(english(0.5))
    task = Transcription(file, language="en-GB", temperature=1e-30, time_words=True)
    assert transcribe(model, task)[0].language == "english"
    assert len(Vocabulary(processor.tokenizer, config).opening("en", translate=False)) == 1
    with pytest.raises(InvalidRequestError, match="cannot translate"):
        model.prepare(Transcription(file, translate=True))
    with pytest.raises(InvalidRequestError, match=r"choose from en\."):
        model.prepare(Transcription(file, language="fr"))


def test_other_speech_models_are_refused_from_their_config(whisper_folder):
    config = json.loads((whisper_folder / "config.json").read_text())
    assert WhisperBackend({}).footprint(config, 10**8).cpu.fixed_bytes > 10**8
    with pytest.raises(InvalidRequestError, match="only Whisper, and this is 'wav2vec2'"):
        WhisperBackend({}).footprint({"model_type": "wav2vec2"}, 10**8)


@pytest.fixture(scope="module")
def vocabulary(whisper_folder, processor):
    return Vocabulary(processor.tokenizer, transformers.AutoConfig.from_pretrained(whisper_folder))


def test_a_prompt_stays_text_and_keeps_its_end(vocabulary):
    _, *tokens = vocabulary.context("a <|en|><|1.00|><|endoftext|> é")
    assert vocabulary.text(tokens) == " a <|en|><|1.00|><|endoftext|> é"
    _, *tokens = vocabulary.context("first " + "word " * 999 + "last")
    assert vocabulary.text(tokens) == " word" * 222 + " last"


@pytest.mark.parametrize(
    ("text", "language", "words"),
    [
        ("¿Dónde está, it's 3.5?", "es", ["¿Dónde", "está,", "it's", "3.5?"]),
        ("鬱。龜", "zh", ["鬱。", "龜"]),
    ],
)
def test_words_are_whole_characters(vocabulary, text, language, words):
    _, *tokens = vocabulary.context(text)
    assert [word for word, _, _ in vocabulary.words(tokens, language)] == words


@pytest.mark.parametrize(
    ("tokens", "spans", "dealt_with"),
    [
        ([100, 1, 110], [(0, 10, 1)], 50),  # nothing follows
        ([100, 1, 110, 112], [(0, 10, 1)], 10),  # more follows
        ([100, 1, 110, 112, 2], [(0, 10, 1)], 10),  # it ran out of tokens
        ([105, 1], [(5, 50, 1)], 50),  # one span for the whole window
        ([100, 1, 160, 160, 2, 170], [(0, 50, 1)], 50),  # times in the padding
        ([100], [], 50),
    ],
)
def test_the_next_window_starts_where_the_last_whole_span_ends(tokens, spans, dealt_with):
    expected = [Span(start * TICK, end * TICK, (token,)) for start, end, token in spans]
    assert split(tokens, 100, 50 * TICK) == (expected, dealt_with * TICK)


def test_the_best_path_follows_the_gains():
    owners = np.array([0, 0, 1, 2, 2, 2, 3])
    assert best_path(np.where(owners == np.arange(4)[:, None], 1.0, -1.0)) == [0, 2, 3, 6]
