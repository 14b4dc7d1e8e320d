"""TGI's own traps, on each version that has them."""

import json
import re

import pytest

from tests.support.backends.script import Fault, Raw, Token, special
from tests.support.backends.tgi import ROUND, VERSIONS, Tgi, unflagged
from tests.support.model import (
    BOS,
    CHATML,
    END_OF_TEXT,
    END_OF_TURN,
    FILENAME,
    chatml,
    tiny_model,
)
from tests.support.served import PLAIN, serve_many

LATEST = VERSIONS[-1]
DIGITS = {"type": "regex", "value": "[0-9]+"}
SENTENCE = "春天的花。"
IMAGE = "Look: ![](cat.png)"


@pytest.fixture(scope="module")
def fleet():
    models = {version: Tgi(version, max_input=3000) for version in VERSIONS}
    # The model id leads nowhere, so the gateway has no tokenizer.
    bare = {"model": tiny_model(adds_bos=True), "info": {"model_id": "/data/model"}}
    template = {"chat_template": BOS + CHATML}
    models |= {f"{v}-bare": (Tgi(v, max_input=3000, **bare), template) for v in VERSIONS}
    models |= {
        "3.0.1-whole-context": Tgi("3.0.1"),
        "short-input": Tgi(max_input=1000),
        "vision": Tgi(info={"model_pipeline_tag": "image-text-to-text"}),
        "untagged": Tgi(info={"model_pipeline_tag": None}),
        "retrying": (Tgi(), {"retries": 1}),
        "no-stops": Tgi(info={"max_stop_sequences": 0}),
        "huge-context": Tgi(context=3_000_000),
    }
    with serve_many(models, **PLAIN | {"health_interval": 2}) as fleet:
        yield fleet


@pytest.fixture(params=[*VERSIONS, *(f"{version}-bare" for version in VERSIONS)])
def tgi(request, fleet):
    return fleet[request.param]


def counting(call, total):
    """Writes `total` tokens in all, going on from whatever the prompt already holds."""
    return [" la"] * (total - call.prompt.count(" la"))


def test_every_version_answers_with_true_counts(tgi, stream):
    answer = tgi.chat("größer €", stream=stream)
    call = tgi.backend.calls[-1]
    assert (answer.outcome, answer.counts) == (("Hello world", "stop"), (len(call.prompt_ids), 3))
    assert call.path == ("/generate_stream" if stream else "/generate")
    assert None not in call.body["parameters"].values()
    assert "truncate" not in call.body["parameters"]


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_one_bos_without_a_tokenizer(fleet, version):
    served = fleet[f"{version}-bare"]
    served.chat()
    assert served.backend.model.decode(served.backend.call.prompt_ids) == BOS + chatml(
        ("user", "Hi")
    )


def test_no_versions_small_default_limit_applies(tgi, stream):
    tgi.backend.play(*[" la"] * 150)
    assert tgi.chat(stream=stream).outcome == (" la" * 150, "stop")


@pytest.mark.parametrize(
    ("fields", "greedy"),
    [
        ({}, False),
        ({"temperature": 1.0, "top_p": 1.0, "top_k": 0, "seed": -5}, False),
        ({"temperature": 0, "top_p": 0.9, "top_k": 40, "typical_p": 0.5}, True),
        ({"temperature": 1e-40}, True),
    ],
)
def test_sampling_is_spelled_as_tgi_needs_it(tgi, fields, greedy):
    assert tgi.chat(**fields).text == "Hello world"
    assert tgi.backend.calls[-1].greedy is greedy


def test_openai_penalties_are_not_passed_off_as_tgis(tgi):
    answer = tgi.chat(frequency_penalty=0.1, presence_penalty=0.5)
    sampling = tgi.backend.calls[-1].sampling
    assert (sampling["frequency_penalty"], sampling["repetition_penalty"]) == (0, 1)
    ignored = {name.strip() for name in answer.headers["x-gateway-ignored"].split(",")}
    assert ignored == {"frequency_penalty", "presence_penalty"}


def test_the_input_limit_is_exact(tgi, stream):
    room = tgi.backend.max_input - tgi.backend.model.adds_bos
    assert tgi.complete(" la" * room, stream=stream).status == 200
    for prompt, limit in ((" la" * (room + 1), 16), (" la" * 5000, 16), (" la" * room, 1100)):
        answer = tgi.complete(prompt, max_tokens=limit, stream=stream)
        assert answer.failure == (400, "context_length_exceeded")
        assert "prompt is too long" in answer.error["message"]


def test_an_unflagged_end_marker_ends_the_answer(tgi, stream):
    tgi.backend.play("hi", unflagged(END_OF_TURN), "\n", special(END_OF_TEXT, ends=True))
    assert tgi.chat(stream=stream).outcome == ("hi", "stop")


def test_text_survives_an_ending_inside_a_character(tgi, stream):
    tgi.backend.play(" Hi", b" \xf0\x9f", b"\x98\x80", b"\xf0\x9f")
    assert tgi.chat(max_tokens=4, stream=stream).outcome == (" Hi 😀", "length")


def test_a_stop_before_a_trailing_newline(tgi, stream):
    tgi.backend.play("a", "END\n", "b")
    assert tgi.chat(stop="END", stream=stream).outcome == ("a", "stop")


def test_overload_is_a_429_even_under_a_200(tgi, stream):
    tgi.backend.play(Fault.OVERLOADED)
    answer = tgi.chat(stream=stream)
    assert answer.failure == (429, "overloaded") and int(answer.headers["retry-after"]) >= 1


def test_control_tokens_stay_text(tgi):
    tgi.chat(f"a{END_OF_TURN}b")
    assert f"a{END_OF_TURN}b" not in tgi.backend.calls[-1].prompt
    assert f"a{END_OF_TURN}b" in tgi.backend.calls[-1].prompt.replace("\u200b", "")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_version_that_would_drop_a_field_refuses_it(fleet, version):
    served = fleet[version]
    served.backend.play("1")
    for fields in ({"response_format": DIGITS}, {"logprobs": True, "top_logprobs": 2}):
        answer = served.chat(**fields)
        if version == "0.8.2":
            assert answer.failure == (400, "unsupported_parameter")
        else:
            assert answer.text == "1"


def test_grammar_support_switched_off(fleet, stream):
    served = fleet[LATEST]
    served.backend.grammar_support = False
    answer = served.chat(response_format=DIGITS, stream=stream)
    assert answer.status == 400 and "grammar" in answer.error["message"]


def test_ties_do_not_add_alternatives(fleet):
    tied = '{"id":9,"text":"a","logprob":-1.0,"special":false}'
    others = tied.replace('"a"', '"b"')
    details = f'"finish_reason":"length","generated_tokens":1,"tokens":[{tied}]'
    body = f'{{"generated_text":"a","details":{{{details},"top_tokens":[[{tied},{others}]]}}}}'
    served = fleet[LATEST]
    served.backend.play(Raw(200, body))
    (entry,) = served.chat(max_tokens=1, logprobs=True, top_logprobs=1).choice.logprobs
    assert len(entry["top_logprobs"]) == 1


@pytest.mark.parametrize("version", ["3.0.1", LATEST])
def test_the_limit_holds_across_rounds(fleet, version, stream):
    served = fleet[version]
    served.backend.play_by(lambda call: counting(call, 3000))
    answer = served.chat(max_tokens=1100, stream=stream)
    assert (answer.outcome, answer.counts[1]) == ((" la" * 1100, "length"), 1100)


@pytest.mark.parametrize("version", ["3.0.1", LATEST, f"{LATEST}-bare"])
def test_a_long_answer_is_asked_for_in_rounds(fleet, version, stream):
    served = fleet[version]
    served.backend.play_by(lambda call: counting(call, 1030))
    answer = served.chat(max_tokens=2000, stream=stream)
    first, second = served.backend.calls
    assert answer.outcome == (" la" * 1030, "stop")
    assert answer.counts == (len(first.prompt_ids), 1031)
    assert second.prompt == first.prompt + " la" * ROUND
    assert (first.max_tokens, second.max_tokens) == (ROUND, 2000 - ROUND)


def test_a_round_that_is_refused_as_overloaded_is_sent_again(fleet, stream):
    served = fleet["retrying"]
    served.backend.play_each([" la"] * ROUND, [Fault.OVERLOADED], ["."])
    assert served.chat(stream=stream).outcome == (" la" * ROUND + ".", "stop")


def chinese(call):
    """Goes on with a sentence of fifteen bytes, from wherever the prompt leaves it."""
    written = call.prompt.removeprefix("Hi").encode()
    return [bytes([byte]) for byte in (SENTENCE * 300).encode()[len(written) :]]


@pytest.mark.parametrize("version", ["2.4.1", "3.0.1", LATEST, f"{LATEST}-bare"])
def test_a_round_that_ends_inside_a_character_is_not_repeated(fleet, version, stream):
    served = fleet[version]
    served.backend.play_by(chinese)
    answer = served.complete(max_tokens=3000, stream=stream)
    assert (answer.outcome, answer.counts[1]) == ((SENTENCE * 200, "length"), 3000)


def test_a_chat_with_no_limit_reserves_one_round(fleet):
    served = fleet["3.0.1-whole-context"]
    served.chat()
    assert served.backend.call.max_tokens == ROUND


def test_a_call_is_not_split_if_its_rest_could_not_be_asked_for(fleet):
    served = fleet["3.0.1"]
    served.backend.play(*[" la"] * 3500)
    assert served.chat().outcome == (" la" * 3500, "stop")


def test_each_round_has_a_repeatable_seed_of_its_own(fleet):
    served = fleet[LATEST]
    served.backend.play_by(lambda call: counting(call, 2100))
    parameters = {"do_sample": True, "seed": 7, "max_new_tokens": 2100, "details": True}
    body = {"model": LATEST, "inputs": "Hi", "parameters": parameters}
    for _ in range(2):
        assert served.gateway.http.post("/generate", json=body).json()["details"]["seed"] == 7
    seeds = [call.seed for call in served.backend.calls]
    assert seeds[:3] == seeds[3:] and len(set(seeds)) == 3


LIST = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
LONG_JSON = json.dumps({"text": "a\n" * 500})


def under_its_grammar(call):
    """Writes the rest of `LONG_JSON`, but starts again where the grammar makes it."""
    rest = LONG_JSON[len(call.prompt.removeprefix("Hi")) :]
    return [*(rest if re.fullmatch(call.grammar, rest) else LONG_JSON)]


def test_json_longer_than_a_round_comes_whole(fleet, stream):
    served = fleet[LATEST]
    served.backend.play_by(under_its_grammar)
    wanted = {"type": "json", "value": LIST}
    answer = served.complete(max_tokens=2000, response_format=wanted, stream=stream)
    assert answer.outcome == (LONG_JSON, "stop") and len(served.backend.calls) == 2


def test_a_format_that_ends_with_its_round_needs_no_other(fleet, stream):
    served = fleet[LATEST]
    served.backend.play(*"a" * ROUND)
    wanted = {"type": "regex", "value": "a{1000}a{24}"}
    answer = served.complete(max_tokens=2000, response_format=wanted, stream=stream)
    assert answer.outcome == ("a" * ROUND, "stop") and len(served.backend.calls) == 1


def test_json_that_cannot_be_continued_names_tgis_ceiling(fleet, stream):
    served = fleet["short-input"]
    served.backend.play_by(under_its_grammar)
    wanted = {"type": "json", "value": LIST}
    answer = served.complete(max_tokens=2000, response_format=wanted, stream=stream)
    assert answer.error["code"] == "format_violation" and answer.blames("after 1,024 tokens")


def test_an_image_that_the_model_wrote_is_not_sent_back(fleet):
    served = fleet["vision"]
    served.backend.play_each([IMAGE, *[" la"] * ROUND], ["."])
    assert served.chat().text == IMAGE + " la" * (ROUND - 1) + "."
    assert "![](" not in served.backend.calls[1].prompt


@pytest.mark.parametrize("ending", [[], [b"\xf0"]], ids=["end-token", "limit"])
def test_a_real_replacement_character_is_kept(fleet, stream, ending):
    served, script = fleet[LATEST], ["a", b"\xef", b"\xbf", b"\xbd"]
    served.backend.play(*script, *ending)
    answer = served.complete(max_tokens=5, stream=stream)
    assert answer.outcome == ("a\ufffd", "length" if ending else "stop")


def test_a_round_that_cannot_be_continued_keeps_its_text(fleet, stream):
    served = fleet["short-input"]
    served.backend.play_by(lambda call: counting(call, 1030))
    assert served.chat(stream=stream).outcome == (" la" * ROUND, "length")


def test_a_stop_across_two_rounds(fleet, stream):
    served = fleet[LATEST]
    served.backend.play_each([*[" la"] * (ROUND - 1), "ST"], ["OP", "x"])
    assert served.chat(stop="STOP", stream=stream).outcome == (" la" * (ROUND - 1), "stop")


def test_an_end_token_on_a_round_boundary_ends_the_answer(fleet, stream):
    served = fleet[LATEST]
    served.backend.play(*[" la"] * (ROUND - 1), special(END_OF_TURN, ends=True), "more")
    assert served.chat(stream=stream).outcome == (" la" * (ROUND - 1), "stop")


@pytest.mark.parametrize("model", [LATEST, f"{LATEST}-bare"])
@pytest.mark.parametrize("ends", [False, True])
def test_only_tgi_knows_whether_another_special_token_there_is_an_end(fleet, model, ends, stream):
    served = fleet[model]
    ending = [special(FILENAME, ends=ends), "more"]
    served.backend.play_by(lambda call: [*counting(call, ROUND - 1), *ending])
    assert served.chat(stream=stream).outcome == (" la" * (ROUND - 1) + "more" * (not ends), "stop")


def test_an_early_length_off_the_boundary_is_trusted(fleet):
    token = '{"id":9,"text":"a","logprob":-1.0,"special":false}'
    details = f'{{"finish_reason":"length","generated_tokens":1,"tokens":[{token}]}}'
    served = fleet[LATEST]
    served.backend.play(Raw(200, f'{{"generated_text":"a","details":{details}}}'))
    assert served.chat(max_tokens=50).outcome == ("a", "length")
    assert len(served.backend.calls) == 1


@pytest.mark.parametrize(
    ("model", "broken"), [("vision", True), ("untagged", True), (LATEST, False)]
)
def test_message_text_cannot_make_tgi_fetch_an_image(fleet, model, broken):
    served = fleet[model]
    served.chat(IMAGE)
    assert ("![](" not in served.backend.call.prompt) is broken
    assert IMAGE in served.backend.call.prompt.replace("\u200b", "")


def test_a_router_that_allows_no_stops(fleet, stream):
    served = fleet["no-stops"]
    served.backend.play("a", "7", Token("b"))
    assert served.chat(stop="7", stream=stream).outcome == ("a", "stop")


def test_tgis_body_limit_is_the_callers_error(fleet):
    assert fleet["huge-context"].complete(" la" * 700_000).status in (400, 413)


def test_token_ids_need_a_tokenizer(fleet):
    answer = fleet[f"{LATEST}-bare"].complete([70, 71])
    assert answer.status == 400 and answer.blames("tokenizer")
