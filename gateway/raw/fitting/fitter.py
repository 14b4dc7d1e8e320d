"""Learns which shapes of history a template cannot take, and renders any history on it."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice

from msgspec.structs import replace

from gateway.core import large_json
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError
from gateway.core.garbage import detached
from gateway.core.memo import NO_MEMO, Memo, Topic
from gateway.core.request import Json
from gateway.raw.fitting.outline import outline
from gateway.raw.fitting.rewrites import as_transcript, as_transcript_and_answer, tools_in_words
from gateway.raw.fitting.shapes import SHAPES, Shape, history
from gateway.raw.fitting.tracer import Tracer, abridged
from gateway.raw.fitting.turns import SYSTEM_ROLES, Rewrite, Turns, is_blank, paired, say
from gateway.raw.model.sandbox import TooCostly, refuse_if_quadratic
from gateway.raw.model.template import ChatTemplate, TemplateInput, cut_at_open_end, with_open_end

Plan = tuple[Rewrite, ...]

PROBE_TOOL: Json = {
    "name": "probe_tool",
    "description": "c",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}},
}
_PLAIN_EXAMPLES = ("u", "u a u", "u a u a u a u")
_MANY_TURNS = 1024
_QUESTION = TemplateInput([say("user", "?")])


class Fitter:
    def __init__(self, template: ChatTemplate, with_tools: bool, spell: Rewrite | None) -> None:
        """`spell` gives calls the form that the template reads. Without it they become words."""
        self._template = template
        self._tools = [PROBE_TOOL] * with_tools
        self._spell = spell
        self._as_it_is = self._plan(())
        self._in_words = spell and Fitter(template, with_tools, None)
        self._first_plans = Topic[Plan]()

    def render(self, chat: TemplateInput, tools: Sequence[Json] = (), memo: Memo = NO_MEMO) -> str:
        if chat.continue_final_message:  # whatever a rewrite adds after that message is cut off
            opened = replace(
                chat, messages=with_open_end(chat.messages), continue_final_message=False
            )
            return cut_at_open_end(self.render(opened, tools, memo))
        if len(chat.messages) > _MANY_TURNS:
            refuse_if_quadratic(partial(self._try_beginning, chat.messages), len(chat.messages))
        refusal = None
        for turns in self._fitted(chat, memo):
            try:
                return self._template.render(replace(chat, messages=turns), tools)
            except TooCostly:
                raise
            except GatewayError as error:  # of some text or value, which the tracer does not have
                refusal = refusal or detached(error)
        assert refusal
        try:
            raise refusal
        finally:
            del refusal  # its traceback holds this frame

    def _fitted(self, chat: TemplateInput, memo: Memo) -> Iterator[Turns]:
        """The history in each form that the template takes whole, the least changed first."""
        if is_plain := self._is_plain(chat):
            yield chat.messages
        turns = paired(chat.messages)
        trial = replace(chat, messages=outline(abridged(turns), self._template.words))
        key = large_json.dumps([trial, is_plain])
        if first := memo.get(self._first_plans, key):
            yield _apply(first, turns)
        for plan in islice(self._passing(trial, is_plain), 1 if first else 0, None):
            if not first:
                memo.put(self._first_plans, key, first := plan)
            yield _apply(plan, turns)

    def _passing(self, chat: TemplateInput, found: bool) -> Iterator[Plan]:
        """The plans that show the history whole. `found` says that it is whole without one."""
        tracer = Tracer(chat.messages)
        traced: list[Turns] = []
        for plan in self._plans():
            if found and as_transcript_and_answer in plan:
                break  # a refusal of the texts themselves is the template's to make
            if (candidate := _apply(plan, tracer.turns)) in traced:
                continue
            traced.append(candidate)
            if self._shows(tracer, replace(chat, messages=candidate)):
                found = True
                yield plan
        if not found:
            yield self._as_it_is

    def _plans(self) -> Iterator[Plan]:
        yield self._as_it_is
        yield self._plan(self.remedies)
        if self._in_words:
            yield from self._in_words._plans()
        else:
            yield (tools_in_words, as_transcript_and_answer)
            yield (tools_in_words, as_transcript)

    def _plan(self, remedies: Plan) -> Plan:
        return (*remedies, self._spell) if self._spell else (tools_in_words, *remedies)

    def _is_plain(self, chat: TemplateInput) -> bool:
        """Most chats are texts that alternate, and need no trial of their own."""
        turns = chat.messages
        start = turns[0]["role"] == "system"
        if chat.variables or turns[-1]["role"] != "user" or not self._takes_plain[start]:
            return False
        role = "system" if start else "user"
        for turn in turns:
            if turn["role"] != role or len(turn) != 2 or is_blank(turn["content"]):
                return False
            role = "assistant" if role == "user" else "user"
        return True

    @cached_property
    def _takes_plain(self) -> list[bool]:
        """Without a system turn, and with one."""
        return [
            all(self._takes(opening + example, ()) for example in _PLAIN_EXAMPLES)
            for opening in ("", "s ")
        ]

    @cached_property
    def remedies(self) -> Plan:
        """The rewrites that this template needs, in the order in which they are applied."""
        learned: Plan = ()
        for shape in SHAPES:
            if self._spell or not shape.has_tools:
                learned = self._with_remedy(shape, learned)
        return learned

    def _with_remedy(self, shape: Shape, learned: Plan) -> Plan:
        """The plan that shows most of the examples whole, and then best keeps their prefixes."""
        examples = shape.examples.split(",")

        def taken(plan: Plan) -> int:
            return sum(self._takes(example, plan) for example in examples)

        def steady(plan: Plan) -> int:
            return sum(self._keeps_prefix(example, plan) for example in examples)

        # Where an earlier shape's remedy already rewrites this one, another may still do better.
        if (before := taken(learned)) == len(examples) and set(shape.remedies).isdisjoint(learned):
            return learned
        plans = [learned, *[(remedy, *learned) for remedy in shape.remedies]]
        most = max(counts := [before, *map(taken, plans[1:])])
        best = [plan for plan, count in zip(plans, counts, strict=True) if count == most]
        return max(best, key=steady) if len(shape.remedies) > 1 else best[0]

    def _takes(self, example: str, remedies: Plan) -> bool:
        tracer = Tracer(history(example))
        return self._shows(tracer, TemplateInput(_apply(self._plan(remedies), tracer.turns)))

    def _keeps_prefix(self, example: str, remedies: Plan) -> bool:
        """Whether adding the last turn leaves the prompt as it was, up to the text before it."""
        turns = Tracer(history(example)).turns
        before, after = (
            self._try(TemplateInput(_apply(self._plan(remedies), some)))
            for some in (turns[:-1], turns)
        )
        return after.startswith(before.rpartition(turns[-2]["content"] or "\0")[0])

    def _shows(self, tracer: Tracer, chat: TemplateInput) -> bool:
        prompt = self._try(chat)
        if not (prompt and tracer.is_whole_in(prompt)):
            return False
        if self._tools and PROBE_TOOL["name"] not in prompt:
            return False
        # After a system turn, some templates do not open the assistant's.
        ends_in_system = chat.add_generation_prompt and chat.messages[-1]["role"] in SYSTEM_ROLES
        return not ends_in_system or prompt.endswith(self._opening(chat.variables))

    def _opening(self, variables: Json) -> str:
        """What the template adds to start an answer."""
        opened, closed = (
            self._try(replace(_QUESTION, variables=variables, add_generation_prompt=opens))
            for opens in (True, False)
        )
        return opened[len(closed) :] if opened.startswith(closed) else ""

    def _try_beginning(self, turns: Turns, count: int) -> None:
        traced = Tracer(paired(turns[:count])).turns
        self._try(TemplateInput(_apply(self._plan(self.remedies), traced)))

    def _try(self, chat: TemplateInput) -> str:
        return self._template.attempt(chat, self._tools)


def _apply(plan: Plan, turns: Turns) -> Turns:
    for rewrite in plan:
        checkpoint()
        turns = rewrite(turns)
    return turns
