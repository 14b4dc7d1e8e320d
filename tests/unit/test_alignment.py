"""An engine's text is shared out among its tokens, whatever their own spellings lost."""

import random

import pytest

from gateway.core.events import Token
from gateway.dialects.alignment import align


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
