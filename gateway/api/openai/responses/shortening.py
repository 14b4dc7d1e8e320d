"""Cuts the middle out of a history's longest tool results, so that its summary has room."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway.core.messages import Image, Message, MessagePart, Text, ToolResult

_SHORTEST = 200  # characters that any result keeps
_GAP = "\n[… {} characters are left out …]\n"


def longest_allowed(messages: Sequence[Message], excess: int) -> int:
    """The length to which results must be cut for `excess` characters to go."""
    parts = [part for message in messages for part in message.parts]
    lengths = sorted((len(one.text) for one in parts if isinstance(one, ToolResult)), reverse=True)
    total = 0
    for count, length in enumerate(lengths, 1):
        total += length - len(_GAP)
        allowed = (total - excess) // count
        if count == len(lengths) or allowed >= lengths[count]:
            return max(allowed, _SHORTEST)
    return _SHORTEST


def shortened(messages: Sequence[Message], longest: int) -> list[Message]:
    return [replace(one, parts=[_cut(part, longest) for part in one.parts]) for one in messages]


def _cut(part: MessagePart, longest: int) -> MessagePart:
    if not isinstance(part, ToolResult) or len(part.text) <= longest + len(_GAP):
        return part
    text, half = part.text, longest // 2
    text = text[:half] + _GAP.format(len(text) - 2 * half) + text[-half:]
    images = [one for one in part.content if isinstance(one, Image)]
    return ToolResult(part.call_id, text, [Text(text), *images] if images else ())
