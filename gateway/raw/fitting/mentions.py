"""An earlier answer may mention `</think>`. Many templates would drop all that comes before it."""

from gateway.raw.parsing.syntax import Pairs

_VEIL = "\ud801"  # no request can hold half a surrogate pair
_QUOTES = ("`", '"', "'")


def veil_mentions(answer: str, thoughts: Pairs) -> str:
    """Hides such markers from the template. A thought that opens the answer stays one."""
    for opener, closer in thoughts:
        before, found, _ = answer.partition(closer)
        if not found or before.lstrip().startswith(opener):
            continue
        # With neither sign, it ends a thought that the prompt had opened.
        if opener in before or before.endswith(_QUOTES):
            for marker in (opener, closer):
                answer = answer.replace(marker, marker[0] + _VEIL + marker[1:])
    return answer


def unveil(prompt: str) -> str:
    return prompt.replace(_VEIL, "")
