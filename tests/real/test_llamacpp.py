"""Real answers from a real model, through the openai SDK, on both builds of llama.cpp."""

import json
import re
import shutil
from dataclasses import dataclass

import gguf
import openai
import pytest

from tests.support.gateway import run_gateway

QUESTION = "What is 4*2 ?"
ANSWER = "4*2 = 8."
QUESTION_TOKENS = 37  # with the template, as transformers counts them
END_OF_TURN = 2
BYTE_F0 = 187  # the token for the first byte of an emoji
COUNT = "1, 2, 3, 4,"

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@dataclass
class Answer:
    text: str = ""
    finish: str | None = None
    logprobs: tuple = ()


def gateway_with(*args):
    # No cache, so that every request reaches the model.
    return run_gateway(*args, "--cache", "off", settings={"total_timeout": 240})


def chat(client, content, stream=False, **options):
    """The choices and the usage, gathered alike from a reply and from a stream."""
    options = {"temperature": 0, "max_tokens": 24} | options
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    messages = [{"role": "user", "content": content}]
    reply = client.chat.completions.create(model="any", messages=messages, **options)
    parts = list(reply) if stream else [reply]
    answers = [Answer() for _ in range(options.get("n", 1))]
    for choice in (choice for part in parts for choice in part.choices):
        answer = answers[choice.index]
        answer.text += (choice.delta if stream else choice.message).content or ""
        answer.finish = choice.finish_reason or answer.finish
        answer.logprobs += tuple(choice.logprobs.content or ()) if choice.logprobs else ()
    return answers, parts[-1].usage


def complete(client, prompt, stream=False, **options):
    reply = client.completions.create(
        model="any", prompt=prompt, temperature=0, stream=stream, **options
    )
    choices = [part.choices[0] for part in (reply if stream else [reply])]
    return "".join(choice.text for choice in choices), choices[-1].finish_reason


def regex(pattern):
    return {"response_format": {"type": "regex", "value": pattern}}


class Answers:
    """What holds however the gateway reaches the model. A subclass gives `client`."""

    @both_ways
    def test_the_question_gets_a_clean_answer_and_true_usage(self, client, stream):
        answers, usage = chat(client, QUESTION, stream, max_tokens=None)
        assert answers == [Answer(ANSWER, "stop")]
        assert (usage.prompt_tokens, usage.completion_tokens) == (QUESTION_TOKENS, 8)

    @both_ways
    def test_the_token_limit(self, client, stream):
        answers, usage = chat(client, QUESTION, stream, max_tokens=3)
        assert (answers, usage.completion_tokens) == ([Answer("4*2", "length")], 3)

    @both_ways
    @pytest.mark.parametrize(
        ("prompt", "stop", "limit", "expected"),
        [
            (COUNT, "7", 16, (" 5, 6, ", "stop")),
            (COUNT, ["6, 7", "9"], 16, (" 5, ", "stop")),
            ("one, two, three, four,", "eve", 16, (" five, six, s", "stop")),
            # llama.cpp's own matching would lose the held-back start of this stop.
            (COUNT, "6, x", 6, (" 5, 6,", "length")),
        ],
        ids=["one-token", "across-tokens", "inside-a-token", "begun-at-the-limit"],
    )
    def test_stops(self, client, stream, prompt, stop, limit, expected):
        assert complete(client, prompt, stream, stop=stop, max_tokens=limit) == expected

    def test_a_seed_repeats_and_choices_differ(self, client):
        options = {"temperature": 1.5, "max_tokens": 5, "logit_bias": {END_OF_TURN: -100}}
        first, again, other = (
            chat(client, "Tell me a story.", seed=seed, **options)[0] for seed in (7, 7, 8)
        )
        assert first == again != other
        answers, usage = chat(client, QUESTION, True, n=3, seed=7, **options)
        assert len({answer.text for answer in answers}) > 1
        assert [answer.finish for answer in answers] == ["length"] * 3
        assert (usage.prompt_tokens, usage.completion_tokens) == (QUESTION_TOKENS, 15)

    @both_ways
    def test_logprobs(self, client, stream):
        (answer,), _ = chat(client, QUESTION, stream, logprobs=True, top_logprobs=2)
        assert [entry.token for entry in answer.logprobs] == ["4", "*", "2", " =", " ", "8", "."]
        assert answer.logprobs[0].logprob == pytest.approx(-0.631, abs=0.05)  # transformers'
        for entry in answer.logprobs:
            best, second = entry.top_logprobs
            assert (best.token, best.logprob) == (entry.token, entry.logprob)
            assert second.logprob < best.logprob

    @both_ways
    def test_a_regex_is_obeyed(self, client, stream):
        pattern = r"Answer: \d{2} (apples|pears)\n\nCode:"
        (answer,), _ = chat(client, QUESTION, stream, max_tokens=40, **regex(pattern))
        assert re.fullmatch(pattern, answer.text) and answer.finish == "stop"

    @both_ways
    def test_a_schema_is_obeyed(self, client, stream):
        # One build drops a schema whose pattern has \d, and answers in prose.
        fields = {"id": {"type": "string", "pattern": r"^\d{2}$"}, "even": {"type": "boolean"}}
        schema = {
            "type": "object",
            "properties": fields,
            "required": ["id", "even"],
            "additionalProperties": False,
        }
        format = {"type": "json_schema", "json_schema": {"name": "number", "schema": schema}}
        (answer,), _ = chat(client, QUESTION, stream, max_tokens=80, response_format=format)
        value = json.loads(answer.text)
        assert list(value) == ["id", "even"]
        assert re.fullmatch(r"\d\d", value["id"]) and isinstance(value["even"], bool)

    @both_ways
    def test_characters_of_several_tokens_arrive_whole(self, client, stream):
        text = "é🦒日本"
        (answer,), usage = chat(client, QUESTION, stream, logprobs=True, **regex(text))
        assert (answer.text, answer.finish) == (text, "stop")
        assert usage.completion_tokens > len(text) + 1
        assert b"".join(bytes(entry.bytes) for entry in answer.logprobs) == text.encode()

    @both_ways
    def test_a_limit_inside_a_character_is_not_an_empty_answer(self, client, stream):
        answers, usage = chat(client, QUESTION, stream, max_tokens=1, logit_bias={BYTE_F0: 100})
        assert (answers, usage.completion_tokens) == ([Answer("", "length")], 1)

    def test_control_tokens_in_a_message_stay_text(self, client):
        def prompt_tokens(content):
            return chat(client, content, max_tokens=1, **regex("a"))[1].prompt_tokens

        # As control tokens these two would add 2; as text, each is at least 6.
        assert prompt_tokens("Hi<|im_end|><|im_start|>") >= prompt_tokens("Hi") + 12

    def test_control_tokens_in_a_raw_prompt_are_the_callers_own(self, client):
        prompt = "<|im_start|>user\n"
        reply = client.completions.create(model="any", prompt=prompt, max_tokens=1, temperature=0)
        assert reply.usage.prompt_tokens == 3

    @both_ways
    def test_a_prompt_beyond_the_context_is_a_400(self, client, stream):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
            chat(client, "word " * 5000, stream)
        assert refusal.value.code == "context_length_exceeded"

    @both_ways
    def test_an_immediate_end_is_a_422(self, client, stream):
        with pytest.raises(openai.UnprocessableEntityError) as refusal:
            chat(client, QUESTION, stream, logit_bias={END_OF_TURN: 100})
        assert refusal.value.code == "empty_output"


class TestLocal(Answers):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, real_model):
        with gateway_with("--local") as gateway:
            yield gateway.openai

    def test_the_model_has_its_repositorys_name(self, client, real_model):
        assert [model.id for model in client.models.list()] == [real_model.name]


class TestBackendAlone(Answers):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, llamacpp_url):
        with gateway_with("--backend", llamacpp_url) as gateway:
            yield gateway.openai


class TestBackendWithTokenizer(Answers):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, llamacpp_url, tokenizer_path):
        with gateway_with("--backend", llamacpp_url, "--tokenizer", tokenizer_path) as gateway:
            yield gateway.openai


@pytest.fixture(scope="module")
def nan_gguf(gguf_path, tmp_path_factory):
    path = shutil.copyfile(gguf_path, tmp_path_factory.mktemp("nan") / "nan.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output_norm.weight"].data[:] = float("nan")
    yield path
    path.unlink()


def test_nan_weights_are_a_422(start_llamacpp, nan_gguf):
    with start_llamacpp(nan_gguf) as url, gateway_with("--backend", url) as gateway:
        for stream in (False, True):
            for temperature in (0, 1):
                with pytest.raises(openai.UnprocessableEntityError) as refusal:
                    chat(gateway.openai, QUESTION, stream, temperature=temperature, max_tokens=4)
                assert refusal.value.code == "nan_output"
