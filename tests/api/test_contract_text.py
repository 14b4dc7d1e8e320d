"""On every engine: stops, special tokens, UTF-8, finish reasons, usage and logprobs."""

import pytest

from tests.support.backends.script import EOS, NAN, Framing, Gate, Token, special
from tests.support.model import (
    END_OF_TEXT,
    END_OF_TURN,
    FILENAME,
    SECOND_END,
    START_OF_TURN,
    chatml,
)

EURO = [b"\xe2\x82", b"\xac"]
TURN_END = special(END_OF_TURN)  # the backend does not know that it ends the answer

# Script, request fields, then text, finish reason and completion tokens.
ANSWERS = {
    "plain": (["Hello", " world"], {}, "Hello world", "stop", 3),
    "repeated piece": (["ha", "ha"], {}, "haha", "stop", 3),
    "growing pieces": (["a", "ab", "abc"], {}, "aababc", "stop", 4),
    "limit": (["a", "b", "c"], {"max_tokens": 2}, "ab", "length", 2),
    "end on the last token": (["a"], {"max_tokens": 2}, "a", "stop", 2),
    "stop left in": (["go ", "HALT", "x"], {"stop": ["HALT"]}, "go ", "stop", 2),
    "stop over tokens": (["yes", "\n", "Q", ":", "x"], {"stop": ["\nQ:"]}, "yes", "stop", 4),
    "stop in a token": (["a", " jumped", " over"], {"stop": ["ump"]}, "a j", "stop", 2),
    "earliest stop": (["x one two"], {"stop": ["two", "one"]}, "x ", "stop", 1),
    "first stop to complete": (["xabcd"], {"stop": ["abcd", "bc"]}, "xa", "stop", 1),
    "overlapping stop": ([*"aaab", "x"], {"stop": ["aab"]}, "a", "stop", 4),
    "half a stop, limit": (["ok", "##"], {"stop": ["###"], "max_tokens": 2}, "ok##", "length", 2),
    "half a stop, end": (["ok", "##"], {"stop": ["###"]}, "ok##", "stop", 3),
    "stop on the last token": (["6", "7"], {"stop": ["7"], "max_tokens": 2}, "6", "stop", 2),
    "stop as a string": (["N", "E", "END", "x"], {"stop": "END"}, "NE", "stop", 3),
    "fifth stop": (["a", "5", "b"], {"stop": [*"12345"]}, "a", "stop", 2),
    "stop is not a regex": (["ab", "a.", "c"], {"stop": ["a."]}, "ab", "stop", 2),
    "stop of split bytes": (["5", *EURO, "x"], {"stop": ["€"]}, "5", "stop", 3),
    "long stop": (
        ["a", *"xy" * 200, "b"],
        {"stop": ["xy" * 200], "max_tokens": 500},
        "a",
        "stop",
        401,
    ),
    "stop first": (["END", "x"], {"stop": ["END"]}, "", "stop", 1),
    "end token as the stop": ([], {"stop": [END_OF_TURN]}, "", "stop", 1),
    "whitespace": ([" ", "\n"], {}, " \n", "stop", 3),
    "line separators": (
        ["a\u2028b\x85", "\r\n\ndata: c"],
        {},
        "a\u2028b\x85\r\n\ndata: c",
        "stop",
        3,
    ),
    "turn end, other stop": (["hi", TURN_END, "more"], {"stop": ["END"]}, "hi", "stop", 2),
    "turn end, no stops": (["hi", TURN_END, "more"], {"stop": []}, "hi", "stop", 2),
    "turn end, null stop": (["hi", TURN_END, "more"], {"stop": None}, "hi", "stop", 2),
    "turn end spelled out": (["hi<|im", "_end", "|>\n", "more"], {}, "hi", "stop", 3),
    "half a marker": (["hi", "<|im"], {}, "hi<|im", "stop", 3),
    "special token inside": (["a", special(FILENAME), "b"], {}, "ab", "stop", 4),
    "special spelling": (["cp <", "filename", ">"], {}, "cp <filename>", "stop", 4),
    "other end token": (["a", special(END_OF_TEXT, ends=True)], {}, "a", "stop", 2),
    "split character": (["5", *EURO], {}, "5€", "stop", 4),
    "limit in a character": (["5", *EURO], {"max_tokens": 2}, "5", "length", 2),
    "only half a character": (EURO, {"max_tokens": 1}, "", "length", 1),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_answer_is_the_same_on_both_routes_streamed_or_not(served, case):
    script, fields, text, finish, generated = ANSWERS[case]
    if case == "special spelling" and not served.backend.marks_specials:
        text = "cp "  # nothing tells it from the token
    served.backend.play(*script)
    for ask in (served.chat, served.complete):
        for stream in (False, True):
            answer = ask(stream=stream, **fields)
            assert answer.outcome == (text, finish), (ask.__name__, stream)
            assert answer.counts == (len(served.backend.calls[-1].prompt_ids), generated)


@pytest.mark.parametrize(
    "framing",
    [
        Framing(space=False),
        Framing(newline="\r\n", comments=True),
        Framing(write_size=7),
        Framing(write_size=61, newline="\r\n"),
        Framing(padding=2_000_000),
    ],
    ids=["no space", "crlf and comments", "tiny writes", "split crlf", "huge events"],
)
def test_framing_does_not_matter(served, stream, framing):
    served.backend.framing = framing
    served.backend.play("€€€€€€€", "😀")
    assert served.chat(stream=stream).outcome == ("€€€€€€€😀", "stop")


def test_a_turn_marker_never_reaches_the_text(served, stream):
    served.backend.play("a", "<|im_", "start|>", "b", special(START_OF_TURN))
    assert served.chat(stream=stream).text in ("a", "ab")


def test_an_end_token_that_only_generation_config_lists(served, engine, stream):
    if engine == "llamacpp":
        pytest.skip("without the model's files, nothing tells of this token")
    served.backend.play("Bye", special(SECOND_END), "assistant")
    assert served.chat(stream=stream).outcome == ("Bye", "stop")


def test_only_what_could_begin_a_stop_is_held_back(served):
    first, second = Gate(), Gate()
    served.backend.play("yes", " no\nQ", first, "!", second, "\n", "Q", ":")
    with served.open_stream(stop=["\nQ:"]) as reply:
        reply.read_text("yes no")
        first.open()
        reply.read_text("yes no\nQ!")
        second.open()
        assert reply.finish().outcome == ("yes no\nQ!", "stop")


@pytest.mark.parametrize(
    ("script", "stop"), [(["a", " jumped"], ["ump"]), (["a j", special(END_OF_TURN)], [])]
)
def test_an_ending_that_the_backend_misses_cancels_its_call(served, script, stop):
    served.backend.play(*script, Gate())
    assert served.chat(stream=True, stop=stop).outcome == ("a j", "stop")
    call = served.backend.call
    if not (call.ended_at_stop or END_OF_TURN in call.stops):
        call.wait_for_hang_up()


def test_a_stop_that_the_backend_is_not_given_cancels_an_unstreamed_call(served):
    served.backend.play("a", "9", Gate())
    assert served.chat(stop=[*(f"<{n}>" for n in range(40)), "9"]).outcome == ("a", "stop")
    served.backend.call.wait_for_hang_up()


def test_the_backend_streams_only_for_a_caller_who_does(served, engine, stream):
    served.chat(stream=stream)
    # Or to watch for an end token that the backend neither knows nor can be told.
    watches = not served.backend.takes_stops and engine != "llamacpp"  # which has no files
    assert served.backend.call.stream is (stream or watches)


def test_usage_is_sent_only_to_streams_that_ask(served):
    for options in (None, {"include_usage": False}):
        assert served.chat(stream=True, stream_options=options).usage is None
    prompt = served.backend.model.encode(chatml(("user", "Hi")))
    assert served.chat(stream=True).counts == (len(prompt), 3)


def test_an_unstreamed_message_has_every_field(served):
    served.backend.play("END")
    message = served.chat(stop="END").records[0]["choices"][0]["message"]
    assert message["role"] == "assistant" and message["refusal"] is None
    assert message["content"] in ("", None)


def test_echo_keeps_the_prompt_as_it_came(served, stream):
    prompt = f"a STOP{END_OF_TURN} b"
    served.backend.play(" c", "STOP")
    assert served.complete(prompt, echo=True, stop="STOP", stream=stream).text == f"{prompt} c"


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ([special(END_OF_TEXT, logprob=NAN)] * 4, "nan_output"),
        ([Token(".", NAN)] * 4, "nan_output"),
        ([special(END_OF_TEXT, logprob=NAN, ends=True)], "nan_output"),
        ([EOS], "empty_output"),
        ([special(FILENAME)] * 4, "empty_output"),
        (["<|im_", "end|>"], "empty_output"),
    ],
)
def test_garbage_and_silence_are_422(served, stream, script, code):
    if getattr(script[0], "ends", False) and not served.backend.scores_end_token:
        code = "empty_output"
    served.backend.play(*script)
    for ask in (served.chat, served.complete):
        assert ask(stream=stream, max_tokens=4).failure == (422, code)


def test_nan_after_text_is_an_error_too(served, stream):
    served.backend.play("fine", Token(".", NAN))
    assert served.chat(stream=stream).error["code"] == "nan_output"


def test_one_nan_choice_is_enough_but_all_must_be_empty(served, stream):
    served.backend.play_by(
        lambda call: {"a": ["fine"], "b": [], "c": [Token(".", NAN)]}[call.prompt]
    )
    answer = served.complete(["b", "a"], stream=stream)
    assert [choice.text for choice in answer.choices] == ["", "fine"]
    assert served.complete(["b", "b"], stream=stream).failure == (422, "empty_output")
    assert served.complete(["a", "c"], stream=stream).error["code"] == "nan_output"


def test_no_tokens_asked_for_is_not_an_empty_answer(served, stream):
    answer = served.complete("Hello", max_tokens=0, stream=stream)
    assert (answer.outcome, answer.counts) == (("", "length"), (1, 0))


def test_chat_logprobs(served, stream):
    served.backend.play(Token("Hello", -0.25), special(FILENAME), Token(" world", -2.0))
    entries = served.chat(logprobs=True, top_logprobs=2, stream=stream).choice.logprobs
    assert [(e["token"], e["logprob"], bytes(e["bytes"])) for e in entries] == [
        ("Hello", -0.25, b"Hello"),
        (" world", -2.0, b" world"),
    ]
    top = entries[1]["top_logprobs"]
    assert [(one["token"], one["logprob"]) for one in top] == [(" world", -2.0), ("A", -3.0)]


def test_logprobs_come_only_as_asked(served, stream):
    assert served.chat(stream=stream).choice.logprobs == []
    assert served.complete(stream=stream).choice.logprobs == []
    entries = served.chat(logprobs=True, stream=stream).choice.logprobs
    assert [entry["top_logprobs"] for entry in entries] == [[], []]


@pytest.mark.parametrize("alternatives", [0, 2])
def test_completion_logprobs(served, stream, alternatives):
    served.backend.play(Token("Hello", -0.25), Token(" world", -2.0))
    first, second = served.complete(logprobs=alternatives, stream=stream).choice.logprobs
    assert [(e["token"], e["logprob"]) for e in (first, second)] == [
        ("Hello", -0.25),
        (" world", -2),
    ]
    assert second["offset"] - first["offset"] == len("Hello")
    if alternatives:
        assert len(second["top_logprobs"]) == alternatives


def test_an_impossible_alternative_gets_the_floor(served, stream):
    served.backend.play(Token("a", top=(Token("a"), Token("b", float("-inf")))))
    answer = served.chat(logprobs=True, top_logprobs=2, stream=stream)
    if served.backend.writes_infinity:
        (entry,) = answer.choice.logprobs
        assert [one["logprob"] for one in entry["top_logprobs"]] == [-0.5, -9999.0]
    else:
        assert answer.failure == (502, "backend_error")


def test_logprob_bytes_of_a_split_character(served, stream):
    served.backend.play(*EURO)
    entries = served.chat(logprobs=True, stream=stream).choice.logprobs
    merged = served.backend.merges_partial_characters
    assert [e["bytes"] for e in entries] == ([[226, 130, 172]] if merged else [[226, 130], [172]])


@pytest.mark.parametrize(
    ("script", "text", "tokens"),
    [
        (["a", "#", "#", "b"], "a##b", ["a", "#", "#", "b"]),
        (["a", "#", "#", "#"], "a", ["a"]),
        (["a", "b#", "##c"], "ab", ["a", "b#"]),
        (["a", "#"], "a#", ["a", "#"]),
    ],
)
def test_logprobs_around_a_stop(served, stream, script, text, tokens):
    served.backend.play(*script)
    choice = served.chat(stop="###", logprobs=True, stream=stream).choice
    assert (choice.text, [entry["token"] for entry in choice.logprobs]) == (text, tokens)


def test_no_logprob_goes_ahead_of_its_text(served):
    served.backend.play("a", "#", gate := Gate(), "b")
    with served.open_stream(stop="###", logprobs=True) as reply:
        reply.read_text("a")
        assert [entry["token"] for entry in reply.logprobs] == ["a"]
        gate.open()
        assert [entry["token"] for entry in reply.finish().choice.logprobs] == ["a", "#", "b"]


def test_more_alternatives_than_the_backend_gives_are_not_dropped_in_silence(served):
    answer = served.chat(logprobs=True, top_logprobs=20)
    if served.backend.max_top_logprobs >= 20:
        assert len(answer.choice.logprobs[0]["top_logprobs"]) == 20
    elif answer.error:
        assert answer.status == 400 and answer.blames("top_logprobs")
    else:
        assert "top_logprobs" in answer.headers["x-gateway-ignored"]
