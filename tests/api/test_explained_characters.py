"""How an explanation tells the bytes of an unfinished character from a special token."""

import pytest

from tests.api.test_explain import HI, explain, removed
from tests.support.backends.engines import ENGINES
from tests.support.commands import flags_of

EMOJI = [b"\xf0\x9f", b"\x98", b"\x80"]


@pytest.mark.parametrize("engine", ENGINES)
def test_only_an_emoji_that_the_limit_cut_is_unfinished(engine, stream):
    backend, settings = ENGINES[engine]()
    with backend:
        backend.play(*EMOJI, *EMOJI)
        request = HI | {"stream": stream}
        cut, whole = (
            explain(backend, request | {"max_tokens": limit}, *flags_of(settings))
            for limit in (5, 6)
        )
    assert cut["notes"] == [
        "Dropped part of a character, such as an emoji: the answer ended inside it."
    ]
    assert {fate for _, fate in removed(cut["attempts"][0])} == {"unfinished"}
    assert (whole["notes"], whole["attempts"][0]["cleaned"]) == ([], "😀😀")
