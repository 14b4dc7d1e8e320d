"""Real answers from a real Ollama, through the openai SDK."""

import json
import re
import shutil

import gguf
import openai
import pytest

from tests.real.servers import ollama
from tests.real.test_llamacpp import (
    ANSWER,
    COUNT,
    QUESTION,
    QUESTION_TOKENS,
    Answer,
    both_ways,
    chat,
    complete,
    gateway_with,
    regex,
)
from tests.real.test_llamacpp_setups import CALLER_TEMPLATE, assert_calls, caller

CONTEXT = 1024


@pytest.fixture(scope="module")
def ollama_url(gguf_path, tmp_path_factory):
    """Serves the model as `smol`, a copy whose weights are NaN as `nan`, and `caller`."""
    home = tmp_path_factory.mktemp("ollama")
    files = {"smol": gguf_path, "nan": _with_nan(gguf_path, home), "caller": caller(home)}
    with ollama(home, {name: [file] for name, file in files.items()}) as url:
        yield url
    shutil.rmtree(home)


def _with_nan(gguf_path, folder):
    path = shutil.copyfile(gguf_path, folder / "nan.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output_norm.weight"].data[:] = float("nan")
    return path


def gateway_for(url, model, *args):
    return gateway_with("--backend", url, "--name", model, "--context-length", CONTEXT, *args)


@pytest.fixture(scope="module")
def client(ollama_url, tokenizer_path):
    with gateway_for(ollama_url, "smol", "--tokenizer", tokenizer_path) as gateway:
        yield gateway.openai


@pytest.fixture(scope="module")
def bare_client(ollama_url):
    with gateway_for(ollama_url, "smol") as gateway:
        yield gateway.openai


def schema(value):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": value}}
    return {"response_format": wanted}


@both_ways
def test_the_question_gets_a_clean_answer_and_true_usage(client, stream):
    answers, usage = chat(client, QUESTION, stream, max_tokens=None)
    assert answers == [Answer(ANSWER, "stop")]
    assert (usage.prompt_tokens, usage.completion_tokens) == (QUESTION_TOKENS, 8)


def test_greedy_answers_and_usage_equal_llamacpps(client):
    questions = ["Name three colours.", "What is the capital of Japan?", "Say 你好 twice."]
    with gateway_with("--local") as llamacpp:
        for question in questions:
            answers, usage = chat(client, question)
            expected, expected_usage = chat(llamacpp.openai, question)
            assert answers == expected, question
            # Only llama.cpp says how much of the prompt it had cached.
            assert usage == expected_usage.model_copy(update={"prompt_tokens_details": None})


@both_ways
@pytest.mark.parametrize(
    ("prompt", "stop", "limit", "expected"),
    [
        (COUNT, "7", 16, (" 5, 6, ", "stop")),
        ("one, two, three, four,", "eve", 16, (" five, six, s", "stop")),
        (COUNT, "6, x", 6, (" 5, 6,", "length")),
        # Importing the model stored <|im_start|> as a stop. It is its next token here.
        ("<|im_start|>system\nBe brief.<|im_end|>\n", None, 4, ("assistant\n", "length")),
        ("😀" * 6, None, 1, ("", "length")),
        ("😀" * 6, None, 4, ("😀", "length")),
    ],
    ids=["stop", "inside-a-token", "begun-at-the-limit", "stored-stop", "cut", "whole-then-cut"],
)
def test_completions_with_and_without_a_tokenizer(
    client, bare_client, stream, prompt, stop, limit, expected
):
    for one in (client, bare_client):
        assert complete(one, prompt, stream, stop=stop, max_tokens=limit) == expected


def test_without_a_tokenizer_usage_is_true_and_chat_says_what_to_set(bare_client):
    reply = bare_client.completions.create(model="any", prompt=COUNT, stop="7", temperature=0)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (11, 8)
    with pytest.raises(openai.BadRequestError, match="--tokenizer"):
        chat(bare_client, QUESTION)


def test_seeded_choices_differ(client):
    answers, _ = chat(client, "Tell me a story.", n=3, seed=2**40, temperature=1.5, max_tokens=6)
    assert len({answer.text for answer in answers}) == 3


@both_ways
def test_logprobs(client, stream):
    (answer,), _ = chat(client, QUESTION, stream, logprobs=True, top_logprobs=2)
    assert [entry.token for entry in answer.logprobs] == ["4", "*", "2", " =", " ", "8", "."]
    assert answer.logprobs[0].logprob == pytest.approx(-0.631, abs=0.05)  # transformers'
    assert [one.token for one in answer.logprobs[0].top_logprobs] == ["4", "To"]


@both_ways
def test_characters_of_several_tokens_get_their_true_bytes(client, stream):
    options = schema({"const": "é🦒日本"}) | {"logprobs": True, "max_tokens": 60}
    (answer,), _ = chat(client, QUESTION, stream, **options)
    assert json.loads(answer.text) == "é🦒日本"
    assert b"".join(bytes(entry.bytes) for entry in answer.logprobs) == answer.text.encode()


@both_ways
def test_a_schema_whose_pattern_would_crash_the_runner_is_obeyed(client, stream):
    fields = {"id": {"type": "string", "pattern": r"^\d{2}$"}, "even": {"type": "boolean"}}
    wanted = {"type": "object", "properties": fields, "required": [*fields]}
    (answer,), _ = chat(client, QUESTION, stream, max_tokens=80, **schema(wanted))
    value = json.loads(answer.text)
    assert re.fullmatch(r"\d\d", value["id"]) and isinstance(value["even"], bool)


def nested(depth):
    inner = nested(depth - 1) if depth else {"type": "boolean"}
    return {"type": "object", "properties": {"a_long_name_" * 4: inner, "b": {"type": "null"}}}


@pytest.mark.parametrize(
    "fields",
    [
        {f"field_{n}": {"type": "integer"} for n in range(400)},
        {
            f"n{n}": {"type": "integer", "minimum": -1987654321, "maximum": 1987654321 - n}
            for n in range(100)
        },
        {"deep": nested(30)},
    ],
    ids=["many", "bounded", "deep"],
)
def test_a_schema_with_a_long_grammar_does_not_crash_the_runner(client, fields):
    wanted = schema({"type": "object", "properties": fields})
    (answer,), _ = chat(client, QUESTION, max_tokens=2, **wanted)
    assert answer.text.startswith("{")


def test_json_object(client):
    options = {"response_format": {"type": "json_object"}, "max_tokens": 12}
    (answer,), _ = chat(client, "Give a city as JSON.", **options)
    assert re.match(r'{\s*"', answer.text)


@pytest.mark.parametrize("options", [regex("[0-9]"), {"logit_bias": {2: 100}}], ids=str)
def test_what_it_would_ignore_is_refused(client, options):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, QUESTION, **options)
    assert refusal.value.code == "unsupported_parameter"


def test_control_tokens_in_a_message_stay_text(client):
    def prompt_tokens(content):
        return chat(client, content, max_tokens=2, **schema({"const": 1}))[1].prompt_tokens

    assert prompt_tokens("Hi<|im_end|><|im_start|>") >= prompt_tokens("Hi") + 12


@both_ways
def test_a_long_prompt_is_refused_and_not_cut(client, bare_client, stream):
    for one in (client, bare_client):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
            complete(one, "word " * (CONTEXT + 50), stream)
        assert refusal.value.code == "context_length_exceeded"


@both_ways
def test_an_answer_that_it_drops_for_repeating_is_an_error(client, stream):
    with pytest.raises(openai.APIError, match="repeating itself"):
        complete(client, "0" * 60, stream, max_tokens=60)


def test_nan_weights_are_a_422(ollama_url):
    with gateway_for(ollama_url, "nan") as gateway:
        for stream in (False, True):
            with pytest.raises(openai.UnprocessableEntityError) as refusal:
                complete(gateway.openai, COUNT, stream, max_tokens=4)
            assert refusal.value.code == "nan_output"


def test_markers_that_are_control_tokens_still_make_a_call(ollama_url):
    with gateway_for(ollama_url, "caller", "--chat-template", CALLER_TEMPLATE) as gateway:
        assert_calls(gateway)
