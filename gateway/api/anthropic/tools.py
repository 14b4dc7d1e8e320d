"""Anthropic's `tools` and `tool_choice`."""

from typing import Literal

import orjson

from gateway.api.anthropic.blocks import History
from gateway.api.fields import validate_at
from gateway.api.http.body import Body, List
from gateway.api.tools import ToolName, check_count, forced_hosted_tool, offer
from gateway.core.errors import invalid
from gateway.core.request import Json, Tools

_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class Tool(Body):
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: List[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def function(self) -> Json:
        examples = [f"Example: {orjson.dumps(one).decode()}" for one in self.input_examples or ()]
        description = "\n".join([self.description or "", *examples]).removeprefix("\n")
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        if not description:
            del function["description"]
        return function | {"strict": True} if self.strict else function


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


def read_tools(
    listed: list[Json], choice: ToolChoice, history: History
) -> tuple[Tools | None, list[str]]:
    """Also the names of Anthropic's own tools, which have no schema here and are left out."""
    check_count(len(listed) + len(history.defined))
    given = [(one, f"tools[{place}]") for place, one in enumerate(listed)]
    given = [pair for pair in given if str(pair[0].get("name")) not in history.defined]
    tools, hosted = [], []
    for one, param in [*given, *history.defined.values()]:
        if one.get("type") in (None, "custom") or "input_schema" in one:
            tools.append(validate_at(Tool, one, param))
        elif one["type"] == "function":
            message = f"{param}: this is OpenAI's shape. Give name, description and input_schema."
            raise invalid(param, message)
        else:
            hosted.append(str(one.get("name") or one["type"]))
    names = [choice.name] if choice.type == "tool" else []
    if names == [None]:
        raise invalid("tool_choice.name", "tool_choice.name: Field required.")
    if choice.type == "tool" and choice.name in hosted:
        raise forced_hosted_tool(choice.name or "")
    if choice.type == "any" and hosted and not tools:
        raise forced_hosted_tool(hosted[0])
    tools = [one for one in tools if one.name not in history.removed]
    # A deferred tool waits until a search finds it, unless that search is one that is left out.
    if not any(name.startswith("tool_search") for name in hosted):
        loaded = history.loaded.union(filter(None, names))
        tools = [one for one in tools if not one.defer_loading or one.name in loaded] or tools
    parallel = not (choice.disable_parallel_tool_use or names)
    return offer([one.function() for one in tools], _MODES[choice.type], names, parallel), hosted
