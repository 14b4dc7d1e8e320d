"""Anthropic's messages and content blocks, read into the gateway's own."""

from collections.abc import Iterator, Sequence
from typing import Literal

import orjson
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from gateway.api.fields import string_at
from gateway.api.http.body import List
from gateway.core.errors import invalid, unsupported
from gateway.core.messages import (
    Image,
    Message,
    MessagePart,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    joined,
)
from gateway.core.request import Json
from gateway.media.reading import from_base64, from_url, misplaced, not_fetched

# Claude Code's first system block differs between conversations, which would spoil prefix caches.
_BILLING = "x-anthropic-billing-header"
_BETWEEN_BLOCKS = "\n\n"


@with_config(ConfigDict(strict=True, extra="allow"))
class Turn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | List[Json]


class History:
    """A conversation, and what it has said about the tools."""

    def __init__(self, system: str | list[Json] | None, turns: Sequence[Turn]) -> None:
        self.messages: list[Message] = []
        self.loaded: set[str] = set()  # tools that it names, which are no longer deferred
        self.removed: set[str] = set()
        self.defined: dict[str, tuple[Json, str]] = {}  # tools that it adds, with their places
        self._add_system(system or "", "system")
        for place, turn in enumerate(turns):
            content, param = turn["content"], f"messages[{place}].content"
            if turn["role"] == "system":
                self._add_system(content, param)
            elif turn["role"] == "user":
                self._add_user(content, param)
            else:
                parts = [*self._assistant_parts(content, param)]
                self.messages.append(Message("assistant", parts or [Text("")]))

    def _add_system(self, content: str | list[Json], param: str) -> None:
        texts = [self._text(block, at) for block, at in _blocks(content, param)]
        # As one string, the system prompt may follow that header's line.
        texts = [one.partition("\n")[2] if one.startswith(_BILLING) else one for one in texts]
        if text := _joined(texts):
            self.messages.append(Message("system", [Text(text)]))

    def _add_user(self, content: str | list[Json], param: str) -> None:
        results: list[Message] = []
        pieces: list[str | Image] = []
        for block, at in _blocks(content, param):
            if block.get("type") == "tool_result":
                results.append(Message("tool", [self._result(block, at)]))
            else:
                pieces += self._pieces(block, at)
        self.messages += results
        if any(pieces) or not results:
            self.messages.append(Message("user", joined(pieces, _BETWEEN_BLOCKS)))

    def _result(self, block: Json, param: str) -> ToolResult:
        pieces = self._all_pieces(block.get("content") or "", f"{param}.content")
        content = [*joined(pieces, _BETWEEN_BLOCKS)]
        if block.get("is_error"):  # templates have no flag
            text = content[0].text if isinstance(content[0], Text) else None
            if text is None:
                content.insert(0, Text("Error: "))
            elif not text.lower().startswith("error"):
                content[0] = Text(f"Error: {text}")
        return ToolResult.of(string_at(block, "tool_use_id", param), content)

    def _all_pieces(self, content: object, param: str) -> list[str | Image]:
        return [one for block, at in _blocks(content, param) for one in self._pieces(block, at)]

    def _pieces(self, block: Json, param: str) -> list[str | Image]:
        """Of a block in a place where images may be."""
        kind, source = block.get("type"), block.get("source")
        if kind == "image":
            return [_image(source, f"{param}.source")]
        if kind == "document" and isinstance(source, dict) and source.get("type") == "content":
            inner = self._all_pieces(source.get("content"), f"{param}.source.content")
            return [*_labels(block, "title", "context"), *inner]
        return [self._text(block, param)]

    def _assistant_parts(self, content: str | list[Json], param: str) -> Iterator[MessagePart]:
        for block, at in _blocks(content, param):
            kind = str(block.get("type"))
            if kind == "thinking":
                yield Reasoning(string_at(block, "thinking", at))
            elif kind == "tool_use":
                if not isinstance(arguments := block.get("input"), dict):
                    raise invalid(f"{at}.input", f"{at}.input: should be an object.")
                self.loaded.add(name := string_at(block, "name", at))
                yield ToolCall(string_at(block, "id", at), name, arguments)
            elif kind.endswith(("_tool_use", "_tool_result")):  # a hosted tool's, from elsewhere
                yield Text(f"\n{orjson.dumps(block).decode()}\n")
            elif kind != "redacted_thinking":
                yield Text(self._text(block, at))

    def _texts(self, content: object, param: str) -> str:
        return _joined([self._text(block, at) for block, at in _blocks(content, param)])

    def _text(self, block: Json, param: str) -> str:
        kind = str(block.get("type"))
        if kind == "text":
            return string_at(block, "text", param)
        if kind == "document":
            return _joined([*_labels(block, "title", "context"), self._document(block, param)])
        if kind in ("search_result", "compaction"):
            text = self._texts(block.get("content") or "", f"{param}.content")
            return _joined([*_labels(block, "title", "source"), text])
        if kind == "tool_reference":
            self.loaded.add(name := string_at(block, "tool_name", param))
            return f"The tool {name} can now be called."
        if kind in ("tool_addition", "tool_removal"):
            self._change_tools(block.get("tool"), kind == "tool_addition", f"{param}.tool")
            return ""
        if kind in ("tool_use", "tool_result", "thinking"):
            role = "a user" if kind == "tool_result" else "an assistant"
            raise invalid(param, f"{param}: a {kind} block belongs directly in {role} message.")
        if kind == "image":
            raise misplaced(param)
        raise unsupported(param, f"{param}: only text and images are supported, not {kind[:40]!r}.")

    def _document(self, block: Json, param: str) -> str:
        source = block.get("source")
        if isinstance(source, dict) and source.get("type") == "text":
            return string_at(source, "data", f"{param}.source")
        if isinstance(source, dict) and source.get("type") == "content":
            return self._texts(source.get("content"), f"{param}.source.content")
        raise unsupported(param, f"{param}: only a document of plain text is supported.")

    def _change_tools(self, tool: object, adds: bool, param: str) -> None:
        if not isinstance(tool, dict):
            raise invalid(param, f"{param}: should be an object.")
        if isinstance(definition := tool.get("definition"), dict):
            name = string_at(definition, "name", f"{param}.definition")
            self.defined[name] = definition, f"{param}.definition"
        else:
            name = string_at(tool, "name", param)
        if adds:
            self.loaded.add(name)
            self.removed.discard(name)
        else:
            self.removed.add(name)


def _blocks(content: object, param: str) -> Iterator[tuple[Json, str]]:
    """Each block with its place in the body."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise invalid(param, f"{param}: should be a string or a list of blocks.")
    return ((block, f"{param}[{place}]") for place, block in enumerate(content))


def _image(source: object, param: str) -> Image:
    if not isinstance(source, dict):
        raise invalid(param, f"{param}: should be an object.")
    if (kind := source.get("type")) == "base64":
        return from_base64(string_at(source, "data", param), f"{param}.data")
    if kind == "url":
        return from_url(source.get("url"), f"{param}.url")
    if kind == "file":
        raise not_fetched(param)
    raise invalid(f"{param}.type", f"{param}.type: should be base64.")


def _labels(block: Json, *names: str) -> list[str]:
    return [block[name] for name in names if isinstance(block.get(name), str)]


def _joined(texts: list[str]) -> str:
    return _BETWEEN_BLOCKS.join(filter(None, texts))
