"""vLLM's own ways to ask for a format, so that its callers need change only their URL."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from gateway.api.fields import ANY_OBJECT, ResponseFormat, embedded_object, unknown_fields
from gateway.api.http.body import Body, List
from gateway.config.settings import Settings
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Format, Json

Schema = Annotated[str | Json, Field(union_mode="left_to_right")]


class StructuredOutputs(Body):
    json_: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    json_object: bool | None = None

    def formats(self, settings: Settings) -> list[Format]:
        for name in ("grammar", "structural_tag"):
            if (self.model_extra or {}).get(name):
                param = f"structured_outputs.{name}"
                raise unsupported(param, f"{param} is not supported. Use json, regex or choice.")
        found = [*_formats("structured_outputs.", self.json_, self.regex, self.choice, settings)]
        if self.json_object:
            found.append(Format(schema=ANY_OBJECT, param="structured_outputs.json_object"))
        return found


class ConstrainedBody(Body):
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None

    def format(self, usual: ResponseFormat | None, param: str, settings: Settings) -> Format | None:
        """The request's one format, from these fields or from OpenAI's, which is at `param`."""
        if _FIELDS.isdisjoint(self.model_fields_set):
            return usual.format(settings, param) if usual else None
        found = [
            *_formats("guided_", self.guided_json, self.guided_regex, self.guided_choice, settings),
            *(self.structured_outputs.formats(settings) if self.structured_outputs else ()),
        ]
        if usual and (format := usual.format(settings, param)):
            found.append(format)
        if len(found) > 1:
            first, second = found[0].param, found[1].param
            raise invalid(first, f"Give {first} or {second}, not both.")
        return found[0] if found else None

    def ignored(self) -> tuple[str, ...]:
        if not self.structured_outputs:
            return unknown_fields(self)
        options = self.structured_outputs.model_extra or {}
        named = [f"structured_outputs.{name}" for name, value in options.items() if value]
        return (*unknown_fields(self), *named)


_FIELDS = frozenset(ConstrainedBody.model_fields)


def _formats(
    prefix: str,
    schema: str | Json | None,
    regex: str | None,
    choices: list[str] | None,
    settings: Settings,
) -> Iterator[Format]:
    if schema not in (None, ""):
        param = f"{prefix}json"
        given = embedded_object(schema, param, settings) if isinstance(schema, str) else schema
        yield Format(schema=given, param=param)
    if regex:
        yield Format(regex=regex, param=f"{prefix}regex")
    if choices:
        # Some engines commit to the first alternative that matches, so a prefix must come later.
        longest_first = sorted(dict.fromkeys(choices), key=len, reverse=True)
        yield Format(regex="|".join(map(re.escape, longest_first)), param=f"{prefix}choice")
