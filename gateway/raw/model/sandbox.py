"""Jinja as transformers sets it up, with a bound on what one rendering may cost.

Real templates multiply a request's counts: some scan all later messages for each message, and some
write the tools again before each turn that equals the last.
"""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import datetime
from functools import lru_cache
from time import thread_time
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError

MOST_CHARACTERS = 2**25
_MOST_STEPS = 8_000_000  # turns of a template's loops
_MOST_SECONDS = 15  # of CPU, for work that is no loop, such as adding to one ever longer string
_STEPS_BETWEEN_CHECKS = 64
_SAMPLE_TURNS = 128
_TOO_MUCH_WORK = "the model's chat template needs too much work for it"
_ABSENT = object()
_DICT_ATTRIBUTES = frozenset(dir(dict))
# Those that Jinja's sandbox hands out as they are.
_HARMLESS_METHODS: dict[type, set[str]] = {
    str: {name for name in dir(str) if not name.startswith(("_", "format"))},
    dict: {"get", "items", "keys", "values"},
}

json_text = json.JSONEncoder(ensure_ascii=False).encode


class TooCostly(GatewayError):
    """Its code and its first words make clients shorten their history."""

    def __init__(self, reason: str) -> None:
        message = f"The prompt is too long: {reason}. Send fewer messages or tools."
        super().__init__("context_length_exceeded", message, "messages")


class _Meter(threading.local):
    """The cost of the rendering that this thread is doing."""

    steps = 0
    deadline = 0.0  # set at the first check, since most renderings never have one

    def check(self) -> None:
        checkpoint()
        self.deadline = self.deadline or thread_time() + _MOST_SECONDS
        if self.steps > _MOST_STEPS or thread_time() > self.deadline:
            raise TooCostly(_TOO_MUCH_WORK)


_meter = _Meter()


def _metered(items: Iterable[Any]) -> Iterable[Any]:
    """Every loop of a template reads its items through this."""
    # A list is sized too, but naming it saves the slow check against an abstract class.
    if isinstance(items, (list, Sized)) and len(items) < _STEPS_BETWEEN_CHECKS:
        before = _meter.steps
        _meter.steps = after = before + len(items)
        if before // _STEPS_BETWEEN_CHECKS != after // _STEPS_BETWEEN_CHECKS:
            _meter.check()
        return items
    return _one_by_one(items)


def _one_by_one(items: Iterable[Any]) -> Iterator[Any]:
    for number, item in enumerate(items):
        if not number % 8:
            _meter.steps += 8
            if not number % _STEPS_BETWEEN_CHECKS:
                _meter.check()
        yield item


def _joined(pieces: Iterable[str]) -> str:
    kept, room = [], MOST_CHARACTERS
    for piece in pieces:
        room -= len(piece)
        if room < 0:
            raise TooCostly(f"the model's chat template makes over {MOST_CHARACTERS} characters")
        kept.append(piece)
    return "".join(kept)


class _GenerationBlocks(Extension):
    """`{% generation %}` marks text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    concat = staticmethod(_joined)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's results, without the exceptions and checks that cost it four times as much."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else _no_field(attribute)
        if (kind is Namespace or kind is LoopContext) and attribute[:1] != "_":
            value = getattr(obj, attribute, _ABSENT)
            return self.undefined(obj=obj, name=attribute) if value is _ABSENT else value
        if attribute in _HARMLESS_METHODS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Neither a built-in method nor a macro can be marked unsafe, or want the context."""
        kind = type(obj)
        if kind is not BuiltinMethodType and kind is not Macro:
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return obj(context.eval_ctx, *args, **kwargs) if kind is Macro else obj(*args, **kwargs)


@lru_cache(1024)
def _no_field(name: str) -> jinja2.Undefined:
    return jinja2.Undefined(obj={}, name=name)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    if not (ensure_ascii or separators or sort_keys) and indent is None:
        return json_text(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_jinja = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
)
_jinja.filters |= {"tojson": _to_json, "metered": _metered}
_jinja.globals["raise_exception"] = _refuse
_jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)


def compile_template(source: str) -> jinja2.Template:
    tree = _jinja.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "metered", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(_jinja)
    template = _jinja.from_string(tree)
    template.globals = dict(template.globals)  # a ChainMap halves the speed
    return template


def run_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    _meter.steps, _meter.deadline = 0, 0
    # `Template.render` would rewrite a failure's traceback, which is slow and is never shown.
    return _joined(template.root_render_func(template.new_context(variables)))  # type: ignore[arg-type]


def refuse_if_quadratic(render_first: Callable[[int], object], turns: int) -> None:
    """Foresees the steps for all the turns, from those for two short beginnings of the history."""
    steps = []
    for count in (_SAMPLE_TURNS, 2 * _SAMPLE_TURNS):
        render_first(count)
        steps.append(_meter.steps)
    squared = (steps[1] - 2 * steps[0]) / 2  # what the sample took beyond a cost for each turn
    if squared * (turns / _SAMPLE_TURNS) ** 2 > _MOST_STEPS:
        raise TooCostly(_TOO_MUCH_WORK)
