"""Refuses a prompt that cannot fit the context, before the work of rendering and hashing it."""

from collections.abc import Iterator

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import prompt_too_long
from gateway.core.request import Chat, Request
from gateway.raw.model.profile import Profile

# A chat with more characters than this for each token that fits is probably too long.
_CHARACTERS_PER_TOKEN = 8
_SHORTEST, _SLICE = 256, 64 * 1024  # characters that are counted in one call
_MADE_BY_A_CUT = 16  # tokens, at most


def refuse_surely_too_long(request: Request, profile: Profile) -> None:
    limit, vocabulary = profile.max_input, profile.tokenizing.vocabulary
    if not limit:
        return
    if not isinstance(request.input, Chat):
        for prompt in request.input:
            if not isinstance(prompt, str) and len(prompt) > limit:
                raise prompt_too_long(len(prompt), limit)
        return
    # A template may drop the thoughts in an earlier answer. All other text reaches the prompt.
    texts = [one.text for one in request.input.messages if one.role != "assistant"]
    texts = [text for text in texts if len(text) > _SHORTEST]
    if vocabulary and sum(map(len, texts)) > max(_SLICE, limit * _CHARACTERS_PER_TOKEN):
        count = 0
        for piece in _slices(texts):
            count += max(0, vocabulary.count(piece) - _MADE_BY_A_CUT)
            if count > limit:
                raise prompt_too_long(f"at least {count}", limit)


def _slices(texts: list[str]) -> Iterator[str]:
    for text in map(str.strip, texts):  # as many templates do
        for start in range(0, len(text), _SLICE):
            checkpoint()
            yield text[start : start + _SLICE]
