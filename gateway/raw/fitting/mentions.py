"""An earlier answer may mention `</think>`. Many templates would drop all that comes before it."""

from gateway.raw.fitting.turns import Turns
from gateway.raw.parsing.syntax import Pairs

_VEIL = "\ud801"  # no request can hold half a surrogate pair
_QUOTES = ("`", '"', "'")


def veil_mentions(turns: Turns, thoughts: Pairs) -> None:
    """Hides such markers from the template, by changing the turns."""
    for opener, closer in thoughts:
        initial = closer[0]  # one character is found many times faster than several
        for turn in turns:
            if turn["role"] == "assistant" and initial in turn["content"]:
                turn["content"] = _veiled(turn["content"], opener, closer)


def _veiled(answer: str, opener: str, closer: str) -> str:
    """A thought that opens the answer stays one."""
    before, found, _ = answer.partition(closer)
    if not found or before.lstrip().startswith(opener):
        return answer
    # With neither sign, it ends a thought that the prompt had opened.
    if opener in before or before.endswith(_QUOTES):
        for marker in (opener, closer):
            answer = answer.replace(marker, marker[0] + _VEIL + marker[1:])
    return answer


def unveil(prompt: str) -> str:
    return prompt.replace(_VEIL, "")
