"""An engine's text is shared out among its tokens, whatever their own spellings lost."""

import random
from types import SimpleNamespace

import pytest

from gateway.core.events import Token
from gateway.core.ids import PromptIds
from gateway.core.request import BackendCall, Prompt, Sampling
from gateway.upstream.dialects.alignment import Aligner, align
from tests.support.backends.detokenizer import Detokenizer, decode


def aligned(pieces, text):
    tokens = align([Token(piece.replace("?", "\ufffd")) for piece in pieces], text)
    return [None if token.special else token.text for token in tokens]


@pytest.mark.parametrize(
    ("pieces", "text", "expected"),
    [
        (["a", "<s>", "b", "[INST]"], "ab", ["a", None, "b", None]),
        (["<b>", "<s>", "<", "s>"], "<b><s>", ["<b>", "<s>", "", ""]),
        (["The", "cat", "", "1", "s"], " The cat 1s", [" The", " cat", " ", "1", "s"]),
        ([" ?", "?", "?", " ", "a"], " 😀 a", [" ", "", "😀", " ", "a"]),
        (["?"] * 6 + ["好"], "你好好", ["", "", "你", "", "", "好", "好"]),
        (["", "€", "", "?,"], "€€,", ["", "€", "", "€,"]),
        (["?", "<s>", "?", "a"], "€a", ["", None, "€", "a"]),
        (["go", " HALT!"], "go HALT", ["go", " HALT"]),
        (["c"], "abc", ["abc"]),
        (["</s>"], "ab", ["ab", None]),
    ],
    ids=[
        *("specials", "a special, then its spelling", "lost spaces", "a space before bytes"),
        *("byte fallback", "parts that read as nothing", "a special inside a character"),
        *("cut at a stop", "held back", "held back until the end token"),
    ],
)
def test_each_token_gets_its_part(pieces, text, expected):
    assert aligned(pieces, text) == expected


def test_no_text_is_lost_or_doubled_however_wrong_the_spellings():
    choose = random.Random(0)
    parts = ["a", "b", " ", "ab", "€", "😀", "<s>", "[x]", "\ufffd", ""]
    for _ in range(5000):
        pieces = ["".join(choose.choices(parts, k=choose.randint(1, 2))) for _ in range(6)]
        text = "".join(choose.choices(parts, k=choose.randint(0, 8)))
        assert "".join(filter(None, aligned(pieces, text))) == text, pieces


BYTES = [bytes([byte]) for byte in range(0x80, 0x100)]
MODELS = {
    "byte-level": SimpleNamespace(),
    "sentencepiece": SimpleNamespace(pieces=()),
}
# Only a byte-level vocabulary has tokens that straddle characters.
STRADDLING = [b" \xf0\x9f", b"\x80\xf0\x9f", b"\xa5,"]
PIECES = [b"<s>", b"a", b" b", b" ", *BYTES, *STRADDLING]
VOCABULARY = SimpleNamespace(specials={0: "<s>"}, bytes_of=PIECES.__getitem__)


def pieces_of(choose, model):
    """An answer with long runs of split characters, which a limit then cuts anywhere."""
    characters = [[bytes([byte]) for byte in one.encode()] for one in "春😀\ufffd"]
    units = [[b"a"], [b" b"], [b" "], [b"<s>"], *characters, characters[2] * 15]
    if model == "byte-level":
        units += [[b" \xf0\x9f", b"\x98", b"\x80\xf0\x9f", b"\x98", b"\x80"]]
        units += [[b"\xe6", b"\x98", b"\xa5,"]]
    pieces = [piece for unit in choose.choices(units, k=6) for piece in unit]
    return pieces[: choose.randint(1, len(pieces))]


def through_an_engine(pieces, model, prompt, size, flushes, spelled):
    """The tokens that an aligner makes of records of `size` tokens."""
    ids = PromptIds.of([PIECES.index(piece) for piece in prompt])
    aligner = Aligner(
        BackendCall(Prompt("", ids), Sampling(), None, vocabulary=VOCABULARY), spelled
    )
    engine, tokens = Detokenizer(model, prompt), []
    for start in range(0, len(pieces), size):
        record, last = pieces[start : start + size], start + size >= len(pieces)
        text = ""
        for piece in record:
            engine.add(b"" if piece == b"<s>" else piece)
            text += "" if flushes else engine.take()  # vLLM decodes each token, SGLang each record
        if flushes:
            text = engine.peek() if last else engine.take()
        new = [Token(decode(model, [one]) * spelled, PIECES.index(one)) for one in record]
        tokens += aligner.feed(new, text, "length" if last else None)
    return tokens


@pytest.mark.parametrize("spelled", [True, False], ids=["logprobs", "ids"])
@pytest.mark.parametrize("flushes", [True, False], ids=["flushes", "holds back"])
@pytest.mark.parametrize("model", MODELS)
def test_every_whole_character_comes_once_however_the_records_fall(model, flushes, spelled):
    choose = random.Random(0)
    for _ in range(1000):
        pieces, size = pieces_of(choose, model), choose.choice([1, 1, 2, 3, 7, 50, 1000])
        tokens = through_an_engine(pieces, MODELS[model], [b"a"], size, flushes, spelled)
        expected = b"".join(pieces).replace(b"<s>", b"").decode(errors="ignore")
        assert "".join(one.text for one in tokens if not one.special) == expected, (pieces, size)
        assert [PIECES[one.id] for one in tokens if one.span] == pieces
        assert [one.special for one in tokens if one.span] == [one == b"<s>" for one in pieces]
