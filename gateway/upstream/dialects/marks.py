"""Some engines want a mark of their own where an image belongs, and add the model's tokens."""

from collections.abc import Iterable

from gateway.core.request import Prompt

_ZERO_WIDTH_SPACE = "\u200b"


def with_marks(prompt: Prompt, marks: Iterable[str], opening: str) -> str:
    """The text with a mark for each image. Anywhere else, a mark's `opening` is broken."""
    broken = opening[0] + _ZERO_WIDTH_SPACE + opening[1:]
    pieces, done = [], 0
    for placed, mark in zip(prompt.images, marks, strict=True):
        pieces += [prompt.text[done : placed.start].replace(opening, broken), mark]
        done = placed.end
    return "".join([*pieces, prompt.text[done:].replace(opening, broken)])
