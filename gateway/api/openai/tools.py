"""Chat's `tools` and `tool_choice`, and the `functions` and `function_call` that they replaced."""

from collections.abc import Sequence
from typing import Any

from gateway.api.fields import validate_at
from gateway.api.tools import Function, check_count, offer
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Json, Tools


def parse_tools(tools: Sequence[Json] | None, choice: Any, parallel: bool | None) -> Tools | None:
    """None when no call is possible."""
    if tools is None and choice is None:
        return None
    check_count(len(tools or ()))
    functions = [_tool(tool, f"tools[{place}]") for place, tool in enumerate(tools or ())]
    mode, chosen = read_choice(choice)
    names = [chosen_name(one) for one in chosen]
    return offer(functions, mode, names, parallel is not False and not names_one(choice))


def parse_functions(functions: Sequence[Json], choice: Any) -> Tools | None:
    """The older form has room for one call in a reply."""
    check_count(len(functions), "functions")
    offered = [function_of(one, f"functions[{place}]") for place, one in enumerate(functions)]
    if isinstance(choice, dict) and "name" in choice:
        mode, names = "required", [choice["name"]]
    elif choice in (None, "auto", "none"):
        mode, names = choice or "auto", []
    else:
        raise invalid("function_call", 'function_call: should be "auto", "none" or {"name": …}.')
    return offer(offered, mode, names, parallel=False, params=("functions", "function_call"))


def _tool(tool: Json, param: str) -> Json:
    kind = tool.get("type", "function")
    if kind != "function":
        message = f"{param}.type: only function tools are supported, not {str(kind)[:40]!r}."
        raise unsupported(f"{param}.type", message)
    return function_of(tool.get("function"), f"{param}.function")


def function_of(function: object, param: str) -> Json:
    if not isinstance(function, dict):
        raise invalid(param, f"{param}: should be an object with a name.")
    validate_at(Function, function, param)
    # The caller's order of fields is kept, because it shows in the prompt.
    return {name: one for name, one in function.items() if one is not None and name != "type"}


def read_choice(choice: Any, flat: bool = False) -> tuple[str, list[Any]]:
    """The mode, and the tools that it is limited to. Responses has `allowed_tools` `flat`."""
    if choice in (None, "auto", "none", "required"):
        return choice or "auto", []
    if names_one(choice):
        # huggingface_hub leaves the type out.
        kind = choice.get("type") or "function"
        if (kind == "function" and chosen_name(choice) is not None) or (
            flat and kind != "function"
        ):
            return "required", [choice]
    elif isinstance(choice, dict):
        subset = {"mode": "auto"} | choice if flat else choice.get("allowed_tools")
        if isinstance(subset, dict) and subset.get("mode") in ("auto", "none", "required"):
            listed = subset.get("tools")
            if isinstance(listed, list) and listed:
                return subset["mode"], listed
    message = 'tool_choice: should be "auto", "none", "required", a function or allowed_tools.'
    raise invalid("tool_choice", message)


def names_one(choice: Any) -> bool:
    return isinstance(choice, dict) and choice.get("type") != "allowed_tools"


def chosen_name(tool: Any) -> Any:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None
