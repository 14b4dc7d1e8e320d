"""Responses' kinds of tools. The model is offered each as a plain function."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from gateway.api.fields import validate_at
from gateway.api.http.body import Body, List
from gateway.api.openai.tools import chosen_name, function_of, names_one, read_choice
from gateway.api.tools import ToolName, check_count, forced_hosted_tool, offer
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Json, Tools

SEARCH = "tool_search"
_MOST_CHANGES = 2048  # each may look at every tool
_DEFAULT_NAMESPACE = "functions"  # Codex's prompts call its tools by their bare names

# How the types begin of the tools that OpenAI runs, or that only its own models know.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "computer"),
    *("shell", "local_shell", "apply_patch", "programmatic_tool_calling", "clock", SEARCH),
)


class Target(Struct, frozen=True):
    """What a call of one function is to the client."""

    item_type: str
    name: str
    namespace: str | None = None


class Namespace(Body):
    name: ToolName
    description: str | None = None
    tools: List[Json]


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


def function_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Toolbox:
    def __init__(self) -> None:
        self._declared: list[Json] = []
        self._withdrawn: set[str] = set()
        self._changes = 0
        self.targets: dict[str, Target] = {}  # by the name that the model knows
        self.ignored: list[str] = []
        self._hosted: list[str] = []

    @property
    def functions(self) -> list[Json]:
        return [one for one in self._declared if one["name"] not in self._withdrawn]

    def add(self, listed: list[Json], param: str, may_repeat: bool = False) -> list[str]:
        """Gives the names by which the model knows these tools."""
        check_count(len(listed), param)
        names = []
        for function, target in self._read_all(listed, param):
            names.append(name := function["name"])
            if not (may_repeat and name in self.targets):
                self._declared.append(function)
                self.targets[name] = target
                check_count(len(self._declared))
        self._withdrawn.difference_update(names)
        return names

    def renew(self, entries: list[Json], param: str) -> None:
        """Each entry is a tool, which takes the place of any of its name, or a reference to one."""
        for entry in entries:
            if "reference" in entry:
                self._withdrawn.difference_update(self._known(entry["reference"]))
        defined = [entry for entry in entries if "reference" not in entry]
        for function, target in self._read_all(defined, param):
            self._count_change()
            by_name = {one["name"]: one for one in (*self._declared, function)}
            self._declared, self.targets[function["name"]] = [*by_name.values()], target
            self._withdrawn.discard(function["name"])
            check_count(len(self._declared))

    def withdraw(self, reference: Json) -> None:
        self._withdrawn.update(self._known(reference))

    def withdraw_all(self) -> None:
        self._count_change()
        self._withdrawn.update(self.targets)

    def _known(self, reference: Any) -> list[str]:
        self._count_change()
        names = self._names_for(reference)
        return [name for name in names if isinstance(name, str) and name in self.targets]

    def _count_change(self) -> None:
        self._changes += 1
        if self._changes > _MOST_CHANGES:
            raise invalid(
                "input", f"input: the tools may be changed at most {_MOST_CHANGES} times."
            )

    def _read_all(self, listed: list[Json], param: str) -> Iterator[tuple[Json, Target]]:
        for place, tool in enumerate(listed):
            at, kind = f"{param}[{place}]", str(tool.get("type", "function"))
            if kind == "namespace":
                yield from self._read_namespace(validate_at(Namespace, tool, at), at)
            elif kind == SEARCH and tool.get("execution") == "client":
                function = {"name": SEARCH} | {
                    n: tool.get(n) for n in ("description", "parameters")
                }
                yield function_of(function, at), Target("tool_search_call", SEARCH)
            elif kind.startswith(_HOSTED):
                self._hosted.append(kind)
                self.ignored.append(kind)
            else:
                yield self._read(tool, at)

    def offered(self, choice: Any, parallel: bool | None) -> Tools | None:
        mode, chosen = read_choice(choice, flat=True)
        check_count(len(chosen), "tool_choice")
        names = [name for tool in chosen for name in self._names_for(tool)]
        only_hosted = not names if chosen else bool(self._hosted and not self.functions)
        if only_hosted and mode == "required":
            raise forced_hosted_tool(str(chosen[0].get("type")) if chosen else self._hosted[0])
        if only_hosted:
            return None
        return offer(self.functions, mode, names, parallel is not False and not names_one(choice))

    def _names_for(self, chosen: Any) -> list[Any]:
        name, targets = chosen_name(chosen), self.targets.items()
        kind = str(chosen.get("type")) if isinstance(chosen, dict) else ""
        if kind == "namespace":
            return [known for known, one in targets if one.namespace == name] or [name]
        if kind.startswith(_HOSTED):
            return [SEARCH] if kind == SEARCH and SEARCH in self.targets else []
        if not isinstance(name, str):
            return [name]
        if isinstance(namespace := chosen.get("namespace"), str):
            return [function_name(name, namespace)]
        if name in self.targets:
            return [name]
        return [known for known, one in targets if one.name == name] or [name]

    def _read_namespace(self, namespace: Namespace, param: str) -> Iterator[tuple[Json, Target]]:
        for place, tool in enumerate(namespace.tools):
            function, target = self._read(tool, f"{param}.tools[{place}]")
            function["name"] = function_name(target.name, namespace.name)
            if namespace.description and place == 0 and namespace.name != _DEFAULT_NAMESPACE:
                about = f"The {function_name('*', namespace.name)} tools: {namespace.description}"
                function["description"] = f"{about}\n\n{function.get('description', '')}".strip()
            yield function, Target(target.item_type, target.name, namespace.name)

    def _read(self, tool: Json, param: str) -> tuple[Json, Target]:
        kind = tool.get("type", "function")
        if kind == "function":
            function = function_of(tool, param)
            function.pop("defer_loading", None)
            return function, Target("function_call", function["name"])
        if kind == "custom":
            custom = validate_at(CustomTool, tool, param)
            return self._with_one_string(custom), Target("custom_tool_call", custom.name)
        message = f"{param}.type: {str(kind)[:40]!r} is not supported. Use function or custom."
        raise unsupported(f"{param}.type", message)

    def _with_one_string(self, tool: CustomTool) -> Json:
        description = tool.description or ""
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if tool.format and tool.format.type == "grammar":
            grammar = tool.format.definition
            description += f"\n\nThe input must fit this {tool.format.syntax} grammar:\n{grammar}"
            if tool.format.syntax == "regex":
                text["pattern"] = f"^(?:{grammar})$"
            else:  # the model reads it, but nothing enforces it
                self.ignored.append(f"{tool.name}.format")
        parameters = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        described = {"name": tool.name, "description": description.strip()}
        return described | {"parameters": parameters, "strict": True}
