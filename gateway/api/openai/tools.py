"""`tools` and `tool_choice`, as chat and Responses both mean them."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from gateway.api.http.body import Body, validate
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.request import Json, Tools

MAX_TOOLS = 512


def _writable(name: str) -> str:
    if not re.fullmatch(r'[^\s<>"\\]{1,128}', name):
        raise ValueError('should be 1 to 128 characters, with no space, <, >, " or backslash')
    return name


class Function(Body):
    name: Annotated[str, AfterValidator(_writable)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


def parse_tools(
    tools: Sequence[Json] | None, choice: Any, parallel: bool | None, flat: bool = False
) -> Tools | None:
    """None when no call is possible. Responses gives a function's fields `flat`, beside `type`."""
    if tools is None and choice is None:
        return None
    if len(tools or ()) > MAX_TOOLS:
        raise invalid("tools", f"tools: at most {MAX_TOOLS} are allowed.")
    offered = [_function(tool, f"tools[{place}]", flat) for place, tool in enumerate(tools or ())]
    by_name = {function["name"]: function for function in offered}
    if len(by_name) < len(offered):
        raise invalid("tools", "tools: two functions have the same name.")
    mode, names = _choice(choice, flat)
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            raise invalid(
                "tool_choice", f"tool_choice: {str(name)[:128]!r} is not one of the tools."
            )
    if mode == "required" and not offered:
        raise invalid("tool_choice", "tool_choice: a call is required, but there are no tools.")
    if mode == "none" or not offered:
        return None
    allowed = [by_name[name] for name in dict.fromkeys(names)] or offered
    named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
    return Tools(offered, allowed, mode == "required", parallel is not False and not named)


def _function(tool: Json, param: str, flat: bool) -> Json:
    kind = tool.get("type", "function")
    if kind != "function":
        message = f"{param}.type: only function tools are supported, not {str(kind)[:40]!r}."
        raise unsupported(f"{param}.type", message)
    function, param = (tool, param) if flat else (tool.get("function"), f"{param}.function")
    if not isinstance(function, dict):
        raise invalid(param, f"{param}: should be an object with a name.")
    try:
        validate(Function, function)
    except GatewayError as error:
        raise invalid(f"{param}.{error.param}", f"{param}.{error.message}") from None
    # The caller's order of fields is kept, because it shows in the prompt.
    return {name: one for name, one in function.items() if one is not None and name != "type"}


def _choice(choice: Any, flat: bool) -> tuple[str, list[Any]]:
    """The mode, and the names that it is limited to."""

    def name_of(tool: Any) -> Any:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        return function.get("name") if isinstance(function, dict) else None

    if choice in (None, "auto", "none", "required"):
        return choice or "auto", []
    # huggingface_hub leaves the type out.
    kind = (choice.get("type") or "function") if isinstance(choice, dict) else None
    if kind == "function" and name_of(choice) is not None:
        return "required", [name_of(choice)]
    if kind == "allowed_tools":
        subset = choice if flat else choice.get("allowed_tools")
        if isinstance(subset, dict) and subset.get("mode") in ("auto", "required"):
            listed = subset.get("tools")
            if isinstance(listed, list) and listed:
                return subset["mode"], [name_of(tool) for tool in listed]
    message = 'tool_choice: should be "auto", "none", "required", a function or allowed_tools.'
    raise invalid("tool_choice", message)
