"""How much a backend may send for one call. It follows from what the call asked for."""

import asyncio

from gateway.core.events import Token
from gateway.core.request import BackendCall
from gateway.resources.threads import take_turn
from gateway.upstream.faults import too_large

PIECE_BYTES = 16 * 1024  # of a stream, which are worked on before other requests get a turn
_LEAST_BYTES = 32 * 1024 * 1024
_ENTRY_BYTES = 256  # of JSON for one token or alternative; the engines take up to about 150
_ECHO_BYTES = 12  # for each character or id of a prompt, which some replies repeat
_TEXT_BYTES = 4096  # for each token of a stream
_MOST_TEXT_BYTES = 128 * 1024 * 1024
_UNKNOWN_LIMIT = 128 * 1024  # tokens
_SPARE_TOKENS = 128 * 1024
_FLOOD_PAUSE = 0.025


def reply_bytes(call: BackendCall) -> int:
    """The most for an unstreamed reply, or for one record of a stream."""
    prompt = len(call.prompt.text) + len(call.prompt.ids or ())
    tokens = call.max_tokens or _UNKNOWN_LIMIT
    if call.prefill:
        tokens += call.prompt.tokens or prompt
    return _LEAST_BYTES + _ECHO_BYTES * prompt + _ENTRY_BYTES * tokens * (1 + call.top_logprobs)


def side_reply_bytes(body: bytes) -> int:
    """At worst, each byte of a text is a token."""
    return _LEAST_BYTES + _ENTRY_BYTES // 2 * len(body)


class StreamLimits:
    """A backend that ignores the token limit, or whose tokens are absurd, would fill the memory."""

    __slots__ = ("_text_left", "_tokens_left")

    def __init__(self, call: BackendCall) -> None:
        tokens = call.max_tokens or _UNKNOWN_LIMIT
        self._tokens_left = tokens + _SPARE_TOKENS
        self._text_left = min(_MOST_TEXT_BYTES, _LEAST_BYTES + _TEXT_BYTES * tokens)

    def count(self, tokens: list[Token], records: int) -> None:
        """A decoder may hold back what a record brought, so each counts as a token too."""
        self._tokens_left -= len(tokens) or records
        for token in tokens:
            self._text_left -= len(token.text)
        if self._tokens_left < 0 or self._text_left < 0:
            raise too_large()


async def give_way(size: int, is_idle: bool) -> None:
    """After a piece of a stream. One that floods with nothing to say gets little of the CPU."""
    if size == PIECE_BYTES:
        await (asyncio.sleep(_FLOOD_PAUSE) if is_idle else take_turn(2 * size))
