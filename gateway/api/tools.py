"""Function tools, as every wire format means them."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from gateway.api.http.body import Body
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.request import Json, Tools

MAX_TOOLS = 512


def _writable(name: str) -> str:
    if not re.fullmatch(r'[^\s<>"\\]{1,128}', name):
        raise ValueError('should be 1 to 128 characters, with no space, <, >, " or backslash')
    return name


ToolName = Annotated[str, AfterValidator(_writable)]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


def check_count(count: int, param: str = "tools") -> None:
    if count > MAX_TOOLS:
        raise invalid(param, f"{param}: at most {MAX_TOOLS} are allowed.")


def offer(
    functions: list[Json],
    mode: str,
    names: Sequence[object],
    parallel: bool,
    params: tuple[str, str] = ("tools", "tool_choice"),
) -> Tools | None:
    """None when no call is possible. `mode` is auto, none or required; `names` limit the calls."""
    listing, choice = params
    by_name = {function["name"]: function for function in functions}
    if len(by_name) < len(functions):
        raise invalid(listing, f"{listing}: two functions have the same name.")
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            raise invalid(choice, f"{choice}: {str(name)[:128]!r} is not one of the {listing}.")
    if mode == "required" and not functions:
        raise invalid(choice, f"{choice}: a call is required, but there are no {listing}.")
    if mode == "none" or not functions:
        return None
    allowed = [by_name[name] for name in dict.fromkeys(names)] or functions
    return Tools(functions, allowed, mode == "required", parallel)


def forced_hosted_tool(name: str) -> GatewayError:
    message = f"tool_choice: the gateway does not have {name[:40]}. Force one of your own tools."
    return unsupported("tool_choice", message)
