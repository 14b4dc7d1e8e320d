"""However the backend splits its tokens and batches them, the answer is the same."""

import random
from copy import copy

import pytest

from gateway.core.errors import GatewayError
from gateway.core.events import Step, Token
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.markers import Markers

END, TURN = "<|end|>", "<|turn|>"
MARKERS = Markers(ends=[END], stripped=[TURN], specials={1: END, 2: TURN, 3: "<file>"})


class Run:
    def __init__(self, batches, stops=(), limit=None, end="length"):
        cleaner = self.cleaner = Cleaner(MARKERS, stops, limit, keep_tokens=True)
        self.sent, self.tokens = [], []
        steps = [Step([t if isinstance(t, Token) else Token(t) for t in one]) for one in batches]
        for step in [*steps, Step([], end)]:
            self.sent.append("".join(part.text for part in cleaner.feed(step)))
            more = True
            while more:
                tokens, more = cleaner.take_tokens(most=3)
                self.tokens += tokens
            assert self.text.startswith("".join(one.visible_text for one in self.tokens)), (
                "sent early"
            )
            if cleaner.cause:
                break

    @property
    def text(self):
        return "".join(self.sent)

    @property
    def outcome(self):
        return self.text, self.cleaner.cause


def one_by_one(*pieces, **options):
    return Run([[piece] for piece in pieces], **options)


def expected(text, stops):
    """The rules, applied to the whole text at once."""
    text, ended, _ = text.partition(END)
    while TURN in text or END in text:
        text = text.replace(TURN, "").replace(END, "")
    matches = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
    return (text[: min(matches)[1]], "stop") if matches else (text, "eos" if ended else "length")


def split(items, rng, chance):
    cuts = [place for place in range(1, len(items)) if rng.random() < chance]
    return [items[a:b] for a, b in zip([0, *cuts], [*cuts, len(items)], strict=True)]


@pytest.mark.parametrize("seed", range(10))
def test_any_split_gives_the_answer_that_the_rules_give(seed):
    rng = random.Random(seed)
    parts = ["a", "b", "ab", " ", "\n", "€", "<", "|", "<|", "turn|>", "end", TURN, TURN, END]
    for _ in range(300):
        text = "".join(rng.choices(parts, k=rng.randint(1, 14)))
        stops = ["".join(rng.choices("ab \n€|<", k=rng.randint(1, 4))) for _ in range(seed % 4)]
        for chance in (0, 0.3, 1):
            pieces = split(text, rng, chance)
            streamed = Run(split(pieces, rng, 0.7), stops)
            whole = Run([pieces], stops)
            assert streamed.outcome == whole.outcome == expected(text, stops), (pieces, stops)
            assert streamed.tokens == whole.tokens
            assert streamed.cleaner.count == whole.cleaner.count == len(whole.tokens)
            assert "".join(one.visible_text for one in whole.tokens) == whole.text, (pieces, stops)


def test_only_text_that_could_begin_a_stop_is_held():
    run = one_by_one("yes", " #", "#", "!", " a<", "b", stops=["###"])
    assert run.sent == ["yes", " ", "", "##!", " a", "<b", ""]


def test_a_stop_that_a_removed_marker_had_split_still_ends_the_text():
    assert one_by_one("x ST", TURN, "OP y", stops=["STOP"]).outcome == ("x ", "stop")


def test_a_stop_cannot_cut_a_marker_in_half():
    assert one_by_one("x", "<|", "end|>", stops=["|"]).outcome == ("x", "eos")


@pytest.mark.parametrize("marker", [TURN, Token(TURN, 2, special=True), Token("", 2)])
def test_a_stop_may_hold_a_marker(marker):
    def tokens(role):
        return "a", marker if isinstance(marker, str) else Token(marker.text, 2), role, "b"

    assert one_by_one(*tokens("user"), stops=[TURN + "user"]).outcome == ("a", "stop")
    assert one_by_one(*tokens("bot"), stops=[TURN + "user"]).outcome == ("abotb", "length")
    assert one_by_one(*tokens("bot"), stops=[TURN]).outcome == ("a", "stop")


def test_a_special_token_goes_by_id_or_flag_and_its_spelling_stays():
    flagged, by_id = Token("<other>", special=True), Token("", 3)
    assert one_by_one("cp ", flagged, by_id, "<file>").text == "cp <file>"


def test_an_id_alone_does_not_remove_other_text():
    assert one_by_one(Token("word", 3)).text == "word"


def test_the_bytes_of_a_character_inside_a_stop_go_with_it():
    run = one_by_one("", "é", "", "", "€", "x", stops=["€"])
    assert [token.shown for token in run.tokens] == [None, None, "", "", ""]


def test_tokens_past_the_limit_are_dropped_and_an_end_token_on_it_is_an_end():
    assert Run([["a", "b", "c"]], limit=2, end="eos").outcome == ("ab", "length")
    assert Run([["a", Token(END, 1, special=True)]], limit=2).outcome == ("a", "eos")


def test_nan_counts_only_before_the_end():
    assert Run([["a", "!", Token("b", logprob=None)]], stops=["!"]).outcome == ("a", "stop")
    with pytest.raises(GatewayError) as caught:
        Run([["a", Token("", 1, None, special=True)]])
    assert caught.value.code == "nan_output"


@pytest.mark.parametrize(
    ("pieces", "options", "empty"),
    [
        ([END], {}, True),
        ([TURN, TURN], {}, True),
        ([" ", END], {}, False),
        (["", ""], {}, False),
        (["x"], {"stops": ["x"]}, False),
        ([END], {"stops": [END]}, False),
        ([], {"limit": 0}, False),
    ],
)
def test_what_counts_as_empty(pieces, options, empty):
    assert one_by_one(*pieces, **options).cleaner.empty is empty


def test_a_run_of_opening_brackets_is_not_held_without_bound():
    run = one_by_one(*"<" * 100)
    assert run.text == "<" * 100
    assert len(run.sent[-1]) < 10


def test_a_whole_reply_reads_as_its_tokens_do_one_by_one():
    chance = random.Random(0)
    odd = [Token(""), Token("<|"), Token("end|>"), Token(END, 1), Token("", 3), Token("x", span=3)]
    odd += [Token("a", logprob=None), Token("<file>", special=True), Token("stop")]

    def outcome(batches, stops, limit):
        cleaner, text = Cleaner(MARKERS, stops, limit, keep_tokens=False), ""
        try:
            for step in [
                *(Step([copy(one) for one in batch]) for batch in batches),
                Step([], "eos"),
            ]:
                text += "" if cleaner.cause else "".join(part.text for part in cleaner.feed(step))
        except GatewayError as error:
            return error.code
        return text, cleaner.cause, cleaner.count

    for _ in range(500):
        tokens = [Token(chance.choice([" la", "é", "b"])) for _ in range(chance.randrange(15, 30))]
        for one in chance.sample(odd, chance.randrange(3)):
            tokens.insert(chance.randrange(len(tokens) + 1), one)
        rules = chance.choice([(), ("stop",), ("éé",)]), chance.choice([None, 16, 20, len(tokens)])
        assert outcome([tokens], *rules) == outcome([[one] for one in tokens], *rules)
