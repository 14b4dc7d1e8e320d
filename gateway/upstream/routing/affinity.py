"""What routing knows of a prompt. It depends on the request alone, so all gateways agree on it."""

from bisect import bisect_right
from collections.abc import Sequence
from zlib import crc32

import msgspec
from msgspec import Struct

from gateway.core.messages import Image, Message, ToolCall
from gateway.core.request import RawPrompt

_SMALLEST_BLOCK = 256  # characters, or token ids
_LONGEST_PREFIX = 2**20  # what follows is not looked at
_CHARACTERS_PER_TOKEN = 4  # for a prompt that nothing has counted
_SAMPLE = 64  # characters of a message, to find it by in the prompt


def _block_ends() -> list[int]:
    """Sixteen blocks for each doubling, so that a long prompt has few more than a short one."""
    ends = [0]
    while ends[-1] < _LONGEST_PREFIX:
        ends.append(ends[-1] + max(_SMALLEST_BLOCK, _power_of_two_within(ends[-1]) // 16))
    return ends


def _power_of_two_within(size: int) -> int:
    return 1 << size.bit_length() >> 1


_ENDS = _block_ends()


class Affinity(Struct, frozen=True, gc=False):
    """A depth is a number of blocks from the start of the prompt."""

    blocks: Sequence[int] = ()  # each is a checksum of the salt and the prompt up to its end
    tokens: float = 0
    density: float = 0  # tokens for each character or id
    stem: int = 0  # the depth that other conversations are likely to share: a system prompt
    history: int = 0  # the depth that this conversation's previous turn had
    conversation: int | None = None  # the same for all its turns
    streams: bool = True  # so its first token shows when the prompt has been read

    def tokens_to(self, depth: int) -> float:
        return _ENDS[depth] * self.density


NO_PREFIX = Affinity()  # for a call that no cache helps: it goes to the least loaded replica


def affinity_of(
    prompt: RawPrompt,
    messages: Sequence[Message] = (),
    scope: str = "",
    tokens: int | None = None,
    streams: bool = True,
) -> Affinity:
    """`messages` are those that the prompt was made of. Prefixes match only within a `scope`."""
    seed = _checksum(scope, 0)
    blocks, checksum = [], seed
    for depth in range(_depth(len(prompt))):
        checksum = _checksum(prompt[_ENDS[depth] : _ENDS[depth + 1]], checksum)
        blocks.append(checksum)
    system, opening, question = _opening(prompt, messages)
    # Where nothing marks the shared part, as with a document or examples, it is a guess.
    stem = min(len(blocks), _depth(max(system, _power_of_two_within(opening // 2))))
    conversation = _checksum(question, blocks[stem - 1] if stem else seed)
    history = _depth(_history(len(prompt), messages))
    tokens = tokens or len(prompt) // (_CHARACTERS_PER_TOKEN if isinstance(prompt, str) else 1)
    density = tokens / max(1, len(prompt))
    return Affinity(blocks, tokens, density, stem, history, conversation, streams)


def unrendered(messages: Sequence[Message], preamble: str = "") -> str:
    """Stands in for the prompt where the backend renders it. `preamble` is for the tools."""
    return "\n".join([preamble, *[_written(message) for message in messages]])


def _checksum(piece: RawPrompt, before: int) -> int:
    if isinstance(piece, str):
        return crc32(piece.encode(errors="surrogatepass"), before)
    return crc32(msgspec.json.encode(piece), before)


def _depth(size: int) -> int:
    return bisect_right(_ENDS, max(0, size)) - 1


def _opening(prompt: RawPrompt, messages: Sequence[Message]) -> tuple[int, int, RawPrompt]:
    """Where the user's first message starts and ends in the prompt, and its text."""
    before = 0
    for message in messages:
        text = message.text
        if message.role == "user" and isinstance(prompt, str):
            # Tools and markers come before it too. A template may also move or change it.
            sample = text[:_SAMPLE].strip()
            start = max(before, prompt.find(sample, before, _LONGEST_PREFIX))
            return start, start + len(text), text[:_LONGEST_PREFIX]
        before += len(text)
    return 0, len(prompt), prompt[:_SMALLEST_BLOCK]


def _history(size: int, messages: Sequence[Message]) -> int:
    """At most the size of the prompt that the latest answer was written for."""
    for message in reversed(messages):
        size -= len(_written(message)) + _SAMPLE  # and its markers
        if message.role == "assistant":
            return size
        if size <= 0:
            break
    return 0


def _written(message: Message) -> str:
    pieces = []
    for part in message.parts:
        if isinstance(part, ToolCall):
            pieces.append(f"{part.name}{part.arguments}")
        else:
            pieces.append(part.digest if isinstance(part, Image) else part.text)
    return "".join(pieces)
