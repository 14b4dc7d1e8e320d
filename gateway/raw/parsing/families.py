"""How each family of models writes its thoughts and calls. All of it is data."""

from gateway.raw.parsing.syntax import (
    CHANNEL,
    END,
    MESSAGE,
    NAME,
    START,
    THINK,
    Family,
    Syntax,
    Tags,
)

_TOOL_CALL = (("<tool_call>", "</tool_call>"),)
_FUNCTION = Syntax("<function=", f"{NAME}>", "</function>")
_QUOTED_NAME = f"""["']?{NAME}["']?\\s*>"""
_MINIMAX = "]<]minimax[>["


def _opens(element: str) -> str:
    return f"<|open|>{element}<|sep|>"


def _closes(element: str) -> str:
    return f"<|close|>{element}<|sep|>"


def _dsml(space: str) -> Syntax:
    invoke, parameter = f"｜DSML｜{space}invoke", f"｜DSML｜{space}parameter"
    key = r' name="(?P<key>[^"]*)"(?: string="(?:(?P<string>true)|(?P<other>false))")?'
    tags = Tags(f"<{parameter}", ">", f"</{parameter}>", key)
    return Syntax(f"<{invoke}", f'name="{NAME}" ?>?', f"</{invoke}>", tags, "/>")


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
                rf"(?:function<｜tool▁sep｜>)?{NAME}\s*(?:<｜tool▁sep｜>|```(?:json)?)?",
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
                rf"(?:functions\.)?{NAME}(?::\d+)?\s*(?:<\|tool_call_argument_begin\|>)?",
                "<|tool_call_end|>",
            ),
        ),
        inner=("<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        interrupts=("<|tool_calls_section_begin|>",),
        named_ids=True,
    ),
    Family(
        "kimi-k3",
        signs=("<|end_of_msg|>",),
        thoughts=((_opens("think"), _closes("think")),),
        wrappers=((_opens("response"), _closes("response")),),
        sections=((_opens("tools"), _closes("tools")),),
        syntaxes=(
            Syntax(
                "<|open|>call",
                rf'tool="{NAME}"[^<]*<\|sep\|>(?:<\|open\|>json[^<]*<\|sep\|>)?',
                _closes("call"),
                Tags(
                    "<|open|>argument",
                    "<|sep|>",
                    _closes("argument"),
                    r' key="(?P<key>[^"]*)"(?: type="(?:(?P<string>string)|(?P<other>\w+))")?',
                ),
                entities=True,
            ),
        ),
        inner=(_closes("call"), _closes("json"), _closes("message")),
        pieces=("<|open|>", "<|close|>", "<|sep|>"),
        ends=frozenset({"<|end_of_msg|>"}),
    ),
    Family(
        "gemma4",
        signs=("<|tool_call>", "<|channel>"),
        thoughts=(("<|channel>thought", "<channel|>"),),
        syntaxes=(Syntax("<|tool_call>", f"(?:call)?:{NAME}", "<tool_call|>", quote='<|"|>'),),
        inner=("<tool_call|>", '<|"|>'),
        pieces=("<|channel>",),
        ends=frozenset({"<|tool_response>", "<turn|>"}),
    ),
    Family(
        "functiongemma",
        signs=("<start_function_call>",),
        syntaxes=(
            Syntax(
                "<start_function_call>",
                f"call:{NAME}",
                "<end_function_call>",
                quote="<escape>",
                quotes_all=True,
            ),
        ),
        inner=("<end_function_call>", "<escape>"),
        ends=frozenset({"<start_function_response>"}),
    ),
    Family(
        "minimax-m3",
        signs=(_MINIMAX,),
        thoughts=(("<mm:think>", "</mm:think>"),),
        sections=((f"{_MINIMAX}<tool_call>", f"{_MINIMAX}</tool_call>"),),
        syntaxes=(
            Syntax(
                f"{_MINIMAX}<invoke name=", _QUOTED_NAME, f"{_MINIMAX}</invoke>", elements=_MINIMAX
            ),
        ),
        pieces=(_MINIMAX,),
    ),
    Family(
        "minimax",
        signs=("<minimax:tool_call>",),
        sections=(("<minimax:tool_call>", "</minimax:tool_call>"),),
        syntaxes=(
            Syntax(
                "<invoke name=",
                _QUOTED_NAME,
                "</invoke>",
                Tags("<parameter name=", ">", "</parameter>", r"""["']?(?P<key>.*?)["']?\s*"""),
            ),
        ),
    ),
    Family(
        "command",
        signs=("<|START_ACTION|>", "<|START_RESPONSE|>"),
        thoughts=(("<|START_THINKING|>", "<|END_THINKING|>"),),
        wrappers=(("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
        sections=(("<|START_ACTION|>", "<|END_ACTION|>"),),
        ends=frozenset({"<|END_OF_TURN_TOKEN|>"}),
    ),
    Family(
        "command-r",
        signs=("followed by a json-formatted list of actions",),
        sections=(("Action: ```json", ""), ("Action:\n```json", ""), ("Action:```json", "")),
    ),
    Family(
        "mistral",
        signs=("[TOOL_CALLS]",),
        thoughts=(("[THINK]", "[/THINK]"), *THINK),
        syntaxes=(Syntax("[TOOL_CALLS]", rf"{NAME}(?:\[CALL_ID\][\w-]*)?(?:\[ARGS\])?"),),
        inner=("[ARGS]", "[CALL_ID]"),
    ),
    Family(
        "glm",
        signs=("<arg_key>",),
        syntaxes=(
            Syntax(
                "<tool_call>",
                NAME,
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
        thoughts=(*THINK, ("<seed:think>", "</seed:think>")),
        sections=(*_TOOL_CALL, ("<seed:tool_call>", "</seed:tool_call>")),
        syntaxes=(
            Syntax(
                "<function=",
                f"{NAME}>?",
                "</function>",
                Tags("<parameter=", ">", "</parameter>", padding="\n"),
            ),
        ),
        interrupts=("<tool_call>\n<function=",),
    ),
    Family(
        "granite",
        signs=("<|tool_call|>", "<function_call>"),
        thoughts=(*THINK, ("Here is my thought process:", "Here is my response:")),
        wrappers=(("<response>", "</response>"),),
        sections=(("<|tool_call|>", ""), ("<function_call>", ""), *_TOOL_CALL),
        past_calls="json",
    ),
    Family("hermes", signs=("<tool_call>",), sections=_TOOL_CALL),
    Family(
        "lfm2",
        signs=("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["),
        sections=(("<|tool_call_start|>", "<|tool_call_end|>"),),
        python=True,
        past_calls="python",
    ),
    Family(
        "llama3",
        signs=("<|python_tag|>", "<|start_header_id|>ipython"),
        sections=(("<|python_tag|>", ""),),
        syntaxes=(_FUNCTION,),
        ends=frozenset({"<|eom_id|>"}),
        bare_calls=True,
        python=True,
    ),
    Family(
        "llama4",
        signs=("<|header_start|>",),
        sections=(("<|python_start|>", "<|python_end|>"),),
        syntaxes=(_FUNCTION,),
        ends=frozenset({"<|eom|>"}),
        bare_calls=True,
        python=True,
    ),
    Family(
        "pythonic",
        signs=("<function_calls>", "[func_name1("),
        sections=(("<function_calls>", "</function_calls>"),),
        python=True,
    ),
    Family(
        "minimax-m1",
        signs=("<tool_calls>",),
        sections=(("<tool_calls>", "</tool_calls>"),),
        thinks_unasked=True,
    ),
)

FAMILIES = {family.name: family for family in _FAMILIES}


def detect_family(template_source: str) -> Family | None:
    for family in _FAMILIES:
        if any(sign in template_source for sign in family.signs):
            return family
    return None
