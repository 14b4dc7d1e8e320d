"""A conversation, in the same terms whichever wire format it came in."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "developer", "user", "assistant", "tool"]


class Text(Struct, gc=False):
    text: str


class Reasoning(Struct, gc=False):
    text: str


class Image(Struct, frozen=True, gc=False):
    """A picture as the caller sent it. `media/decoding.py` finds out whether it is whole."""

    media_type: str  # of the bytes themselves, whatever the caller called them
    base64: str
    digest: str  # the same for equal files, and for no others
    param: str  # its place in the request, for errors

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


Content = Sequence[Text | Image]


def joined(pieces: Sequence[str | Image], between: str) -> Content:
    """Texts that follow each other become one. Without images there is always just one."""
    content: list[Text | Image] = []
    texts: list[str] = []
    for piece in pieces:
        if isinstance(piece, Image):
            content += [Text(between.join(texts)), piece] if texts else [piece]
            texts = []
        elif piece:
            texts.append(piece)
    return [*content, Text(between.join(texts))] if texts or not content else content


class ToolCall(Struct):
    id: str
    name: str
    arguments: dict[str, Any] | str  # as text if they are no JSON object, as when a limit cut them


class ToolResult(Struct):
    call_id: str | None
    text: str
    content: Content = ()  # only if it has images: those and its text, in their order

    @classmethod
    def of(cls, call_id: str | None, content: Content) -> "ToolResult":
        texts = [part.text for part in content if isinstance(part, Text)]
        return cls(call_id, "\n".join(texts), content if len(texts) < len(content) else ())


MessagePart = Text | Image | Reasoning | ToolCall | ToolResult


class Message(Struct, frozen=True):
    role: Role
    parts: Sequence[MessagePart]
    extras: Mapping[str, Any] | None = None  # other fields, such as `name`, for the template

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text | ToolResult)])

    @property
    def images(self) -> list[Image]:
        """In their order, with those of its results."""
        return [
            one
            for part in self.parts
            for one in (part.content if isinstance(part, ToolResult) else (part,))
            if isinstance(one, Image)
        ]
