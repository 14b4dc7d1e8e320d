"""On every engine: what the model is asked to do, and how much of it."""

import pytest

from tests.support.model import VOCABULARY, chatml

NEUTRAL = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "typical_p": 1,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
}
CHAT_OVERHEAD = 8  # tokens that the template adds to one user turn


@pytest.mark.parametrize("fields", [{}, {"temperature": 1}, {"top_p": 1}, {"seed": 7}])
def test_defaults_really_sample_from_the_whole_distribution(served, fields):
    answer = served.chat(**fields)
    call = served.backend.call
    assert not call.greedy
    assert call.sampling == {name: NEUTRAL[name] for name in call.sampling}
    assert "x-gateway-ignored" not in answer.headers


def test_absent_null_and_default_fields_make_the_same_call(served):
    nulls = dict.fromkeys([*NEUTRAL, "stop", "seed", "n", "max_tokens", "logprobs", "tools"])
    others = {"n": 1, "stop": [], "logprobs": False, "response_format": {"type": "text"}}
    for fields in ({}, nulls, NEUTRAL | others, {"top_k": -1}, {"unheard_of": {"a": [1]}}):
        assert served.chat(**fields).text == "Hello world"
    assert [call.body for call in served.backend.calls] == [served.backend.calls[0].body] * 5


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.00001},
        {"temperature": 0.009},
        {"temperature": 0, "top_p": 0.5, "top_k": 5, "seed": 1},
        {"top_p": 0},
    ],
)
def test_greedy(served, fields):
    assert served.chat(**fields).text == "Hello world"
    assert served.backend.call.greedy


@pytest.mark.parametrize(
    "fields",
    [{"top_p": 0.999999999}, {"top_p": 1e-60}, {"top_k": 2**40}, {"repetition_penalty": 1e-60}],
)
def test_values_that_round_badly_never_reach_the_backend(served, fields):
    assert served.chat(**fields).status in (200, 400)
    assert not any(call.refusal for call in served.backend.calls)


@pytest.mark.parametrize("fields", [{"temperature": 0.01}, {"temperature": 2, "top_p": 0.5}])
def test_temperature_and_top_p_are_passed_on(served, fields):
    served.chat(**fields)
    call = served.backend.call
    assert not call.greedy
    assert {name: call.sampling[name] for name in fields} == pytest.approx(fields)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 5),
        ("min_p", 0.25),
        ("repetition_penalty", 1.5),
        ("frequency_penalty", 0.5),
        ("presence_penalty", 0.5),
    ],
)
def test_a_hint_is_applied_or_named_as_ignored(served, stream, name, value):
    answer = served.chat(stream=stream, **{name: value})
    sampling = served.backend.call.sampling
    honoured = name in served.backend.honours
    expected = NEUTRAL | ({name: value} if honoured else {})
    assert sampling == {key: expected[key] for key in sampling}
    assert answer.headers.get("x-gateway-ignored") == (None if honoured else name)


def test_logit_bias_is_applied_or_refused(served):
    answer = served.chat(logit_bias={"42": -100})
    if "logit_bias" in served.backend.honours:
        assert served.backend.call.sampling["logit_bias"] == {42: -100}
    else:
        assert answer.failure == (400, "unsupported_parameter") and answer.blames("logit_bias")


@pytest.mark.parametrize("seed", [0, 42, -1, -5, 2**32 - 1, 2**63 - 1, -(2**63)])
def test_any_seed_repeats(served, seed):
    for _ in range(2):
        assert served.chat(seed=seed).status == 200
    first, second = served.backend.calls
    assert first.seed is not None and first.seed == second.seed
    assert first.seed == seed or seed not in (0, 42)


def test_choices_have_their_own_seeds_and_stop_state(served, stream):
    served.backend.play_each(["a", "ST"], ["OP", "b"], ["c", "ST", "OP", "d"])
    answer = served.chat(n=3, seed=9, temperature=1, stop="STOP", stream=stream)
    assert sorted(choice.text for choice in answer.choices) == ["OPb", "aST", "c"]
    assert answer.counts == (len(served.backend.calls[0].prompt_ids), 9)
    served.chat(n=3, seed=9, temperature=1)
    seeds = [call.seed for call in served.backend.calls]
    assert len(set(seeds[:3])) == 3 and set(seeds[:3]) == set(seeds[3:])


def test_choices_come_in_prompt_order(served, stream):
    served.backend.play_by(lambda call: [call.prompt.upper()])
    answer = served.complete(["a", "bb"], n=2, stream=stream)
    assert [choice.text for choice in answer.choices] == ["A", "A", "BB", "BB"]
    assert answer.counts == (3, 8)


def test_token_id_prompts(served):
    first, second = (served.backend.model.encode(text) for text in ("Hello cat", "5 €"))
    assert served.complete(first).counts == (len(first), 3)
    assert served.backend.call.prompt_ids == first
    assert len(served.complete([first, second]).choices) == 2
    assert sorted(call.prompt_ids for call in served.backend.calls[1:]) == sorted([first, second])


@pytest.mark.parametrize("prompt", [[len(VOCABULARY)], [2**40], [-1]])
def test_a_token_id_outside_the_vocabulary_is_a_400(served, prompt):
    answer = served.complete(prompt)
    assert answer.status == 400 and answer.blames("prompt")


def test_default_limits(served):
    served.backend.play(*[" la", " di"] * 100)
    assert served.complete().outcome == (" la di" * 8, "length")
    assert served.chat().outcome == (" la di" * 100, "stop")
    assert served.chat(max_completion_tokens=3).outcome == (" la di la", "length")


def test_a_default_limit_shrinks_to_what_the_context_leaves(served, stream):
    served.backend.play(*[" la"] * 200)
    prompt = " la" * (served.backend.context - 6)
    assert served.complete(prompt, stream=stream).outcome == (" la" * 6, "length")
    answer = served.chat(prompt.removeprefix(" la" * CHAT_OVERHEAD), stream=stream)
    assert answer.usage["total_tokens"] == served.backend.context
    assert answer.choice.finish == "length"


@pytest.mark.parametrize(("spare", "fields"), [(-100, {}), (50, {"max_tokens": 51})])
def test_overflow_is_a_400_with_the_numbers(served, stream, spare, fields):
    context = served.backend.context
    text = " la" * (context - spare - CHAT_OVERHEAD)
    size = len(served.backend.model.encode(chatml(("user", text))))
    answer = served.chat(text, stream=stream, **fields)
    assert answer.failure == (400, "context_length_exceeded")
    message = answer.error["message"]
    assert "prompt is too long" in message and str(size) in message
    assert str(context) in message or str(context - served.backend.least_room) in message


def test_a_limit_that_just_fits_is_accepted(served):
    assert served.complete("Hello", max_tokens=served.backend.context - 1).status == 200


def test_prompt_scores_that_the_backend_cannot_give_are_a_400(served, engine):
    if engine == "tgi-1.4" or served.backend.scores_prompts:
        pytest.skip("this backend can score a prompt")
    assert served.complete(echo=True, logprobs=1, max_tokens=1).status == 400
