"""`configuration_update`: an input item that changes the request's settings from there on."""

from gateway.api.fields import ResponseFormat, validate_at
from gateway.api.http.body import Body, List
from gateway.api.openai.responses.tools import Toolbox
from gateway.core.request import Json

UPDATE = "configuration_update"


class TextOptions(Body):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Body):
    effort: str | None = None
    summary: str | None = None


class ToolChanges(Body):
    replace: List[Json] | None = None
    add: List[Json] | None = None
    remove: List[Json] | None = None


class Update(Body):
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: ToolChanges | None = None


def latest_options(
    items: list[Json], text: TextOptions, reasoning: ReasoningOptions
) -> tuple[TextOptions, ReasoningOptions]:
    """The request's own options, with what the updates say in their place."""
    for place, item in enumerate(items):
        if item.get("type") == UPDATE:
            update = validate_at(Update, item, f"input[{place}]")
            if update.text and update.text.format:
                text = text.model_copy(update={"format": update.text.format})
            if update.reasoning and update.reasoning.effort:
                reasoning = reasoning.model_copy(update={"effort": update.reasoning.effort})
    return text, reasoning


def update_tools(item: Json, param: str, toolbox: Toolbox) -> None:
    if not (changes := validate_at(Update, item, param).tools):
        return
    if changes.replace is not None:
        toolbox.withdraw_all()
    for reference in changes.remove or ():
        toolbox.withdraw(reference)
    for field, entries in (("replace", changes.replace), ("add", changes.add)):
        toolbox.renew(entries or [], f"{param}.tools.{field}")
