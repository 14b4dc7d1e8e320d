"""How each family of models writes its thoughts and calls. All of it is data."""

from dataclasses import dataclass
from functools import cached_property

Pairs = tuple[tuple[str, str], ...]  # markers that open and close something

_NAME = r"(?P<name>[\w.-]+)"
_THINK = (("<think>", "</think>"),)
_TOOL_CALL = (("<tool_call>", "</tool_call>"),)

# Harmony (gpt-oss) puts a header before each message, to say what kind of message it is.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"


@dataclass(frozen=True)
class Tags:
    """An argument written as `opens`, a key, `splits`, a raw value, `closes`."""

    opens: str
    splits: str
    closes: str
    key: str = r"(?P<key>.+)"  # a group named `string`, if any, says if the value is a string
    padding: str = ""  # what the template puts on both sides of a value


@dataclass(frozen=True)
class Syntax:
    """A call written as `opens`, a head with its name, its arguments, `closes`."""

    opens: str
    head: str
    closes: str = ""
    tags: Tags | None = None  # without these, the arguments are a JSON object
    closes_empty: str = ""  # a shorter way to close a call that has no arguments


@dataclass(frozen=True)
class Family:
    """The markers and call syntaxes of one family.

    Whatever its syntaxes, a JSON call object is accepted after any marker that opens a section or
    a call.
    """

    name: str
    signs: tuple[str, ...]  # a chat template that holds one of these is of this family
    thoughts: Pairs = _THINK
    sections: Pairs = ()  # what surrounds one call or several
    syntaxes: tuple[Syntax, ...] = ()
    inner: tuple[str, ...] = ()  # other markers, which mean nothing outside a call
    ends: frozenset[str] = frozenset()  # markers that end the answer
    interrupts: tuple[str, ...] = ()  # starts of calls that also end a thought
    bare_calls: bool = False  # an answer may be a JSON call object with no marker
    headers: bool = False  # each message starts with a Harmony header
    named_ids: bool = False  # a call's id is functions.NAME:NUMBER, counted through the chat

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The markers that calls follow."""
        return (*dict(self.sections), *[syntax.opens for syntax in self.syntaxes])

    @cached_property
    def reserved(self) -> tuple[str, ...]:
        """The markers that are never content. Outside a call, a tag like </parameter> can be."""
        paired = [marker for pair in self.thoughts + self.sections for marker in pair if marker]
        return (*paired, *self.openers, *self.inner, *sorted(self.ends))

    @cached_property
    def markers(self) -> frozenset[str]:
        """Every marker that the parser consumes."""
        tags = [syntax.tags for syntax in self.syntaxes if syntax.tags]
        return frozenset(self.reserved).union(
            [syntax.closes for syntax in self.syntaxes if syntax.closes],
            *[(tag.opens, tag.closes) for tag in tags],
        )


def _dsml(space: str) -> Syntax:
    invoke, parameter = f"｜DSML｜{space}invoke", f"｜DSML｜{space}parameter"
    key = r' name="(?P<key>[^"]*)"(?: string="(?P<string>true|false)")?'
    tags = Tags(f"<{parameter}", ">", f"</{parameter}>", key)
    return Syntax(f"<{invoke}", f'name="{_NAME}" ?>?', f"</{invoke}>", tags, "/>")


# In the order of detection: several families share <tool_call>, so Hermes comes after them.
_FAMILIES = (
    Family(
        "gpt-oss",
        signs=(CHANNEL,),
        thoughts=(),
        inner=(START, CHANNEL, MESSAGE, END, "<|constrain|>"),
        ends=frozenset({"<|call|>", "<|return|>"}),
        headers=True,
    ),
    Family(
        "deepseek",
        signs=("<｜tool▁calls▁begin｜>", "｜DSML｜", "<｜Assistant｜>"),
        sections=(
            ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
            ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
            ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
            ("<｜DSML｜ calls>", "</｜DSML｜ calls>"),
        ),
        syntaxes=(
            Syntax(
                "<｜tool▁call▁begin｜>",
                rf"(?:function<｜tool▁sep｜>)?{_NAME}\s*(?:<｜tool▁sep｜>|```(?:json)?)?",
                "<｜tool▁call▁end｜>",
            ),
            _dsml(""),
            _dsml(" "),
        ),
        inner=("<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "｜DSML｜"),
    ),
    Family(
        "kimi",
        signs=("<|tool_calls_section_begin|>",),
        sections=(("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),),
        syntaxes=(
            Syntax(
                "<|tool_call_begin|>",
                rf"(?:functions\.)?{_NAME}(?::\d+)?\s*(?:<\|tool_call_argument_begin\|>)?",
                "<|tool_call_end|>",
            ),
        ),
        inner=("<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        named_ids=True,
    ),
    Family(
        "mistral",
        signs=("[TOOL_CALLS]",),
        thoughts=(("[THINK]", "[/THINK]"), *_THINK),
        syntaxes=(Syntax("[TOOL_CALLS]", rf"{_NAME}(?:\[CALL_ID\][\w-]*)?(?:\[ARGS\])?"),),
        inner=("[ARGS]", "[CALL_ID]"),
    ),
    Family(
        "glm",
        signs=("<arg_key>",),
        syntaxes=(
            Syntax(
                "<tool_call>",
                _NAME,
                "</tool_call>",
                Tags("<arg_key>", "<arg_value>", "</arg_value>", r"(?P<key>.+)</arg_key>\s*"),
            ),
        ),
        inner=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ends=frozenset({"<|observation|>", "<|user|>"}),  # its template closes no turn
    ),
    Family(
        "qwen-xml",
        signs=("<parameter=",),
        thoughts=(*_THINK, ("<seed:think>", "</seed:think>")),
        sections=(*_TOOL_CALL, ("<seed:tool_call>", "</seed:tool_call>")),
        syntaxes=(
            Syntax(
                "<function=",
                f"{_NAME}>",
                "</function>",
                Tags("<parameter=", ">", "</parameter>", padding="\n"),
            ),
        ),
        interrupts=("<tool_call>\n<function=",),
    ),
    Family("hermes", signs=("<tool_call>",), sections=_TOOL_CALL),
    Family(
        "llama3",
        signs=("<|python_tag|>", "<|start_header_id|>ipython"),
        sections=(("<|python_tag|>", ""),),
        syntaxes=(Syntax("<function=", f"{_NAME}>", "</function>"),),
        ends=frozenset({"<|eom_id|>"}),
        bare_calls=True,
    ),
)

FAMILIES = {family.name: family for family in _FAMILIES}


def detect_family(template_source: str) -> Family | None:
    for family in _FAMILIES:
        if any(sign in template_source for sign in family.signs):
            return family
    return None
