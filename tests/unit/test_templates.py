"""Prompts equal what transformers renders from the same files."""

import json
import shutil

import pytest
from msgspec.structs import asdict

from gateway.config.settings import ModelOptions
from gateway.core.errors import GatewayError, SetupError
from gateway.local import DEFAULT_MODEL
from gateway.raw.history import template_messages
from gateway.raw.model.files import HubUnreachable, load_files
from gateway.raw.model.guard import MARK, ZERO_WIDTH_SPACE, Guard, unmark
from gateway.raw.model.profile import choose_template
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.model.vocabulary import Vocabulary
from tests.support.model import CHATML, tiny_model
from tests.support.programs import unavailable
from tests.support.reference import run_reference
from tests.support.requests import chat_request

# Between them: BOS, trimming, whitespace control, loop controls, namespaces, generation blocks,
# tojson, the date, variables and reasoning.
TEMPLATES = {
    "chatml": CHATML,
    "trimming": """{{ bos_token }}
{% set ns = namespace(turns=0) %}
{% for m in messages %}
    {% if m.role == 'system' and not m.content %}{% continue %}{% endif %}
    {% set ns.turns = ns.turns + 1 %}
[{{ m.role }} {{ ns.turns }}] {{ m.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
""",
    "rich": """{{- strftime_now('%Y') }}{{ tools is none }}{{ documents is none }}
{{- note | default('') | tojson(indent=2) }}
{%- for m in messages %}
  {{- m.role + ('/' + m.name if m.name is defined else '') }}:
  {%- if m.reasoning_content %}({{ m.reasoning_content }}|{{ m.thinking }}){% endif %}
  {%- if m.role == 'assistant' %}{% generation %} {{ m.content }}{% endgeneration %}
  {%- else %}{{ m.content }}{% endif %}
  {%- for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};
{% endfor %}
{%- if add_generation_prompt and enable_thinking is false %}no{% endif %}""",
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def called(arguments):
    function = {"name": "f", "arguments": arguments}
    return say("assistant", "", tool_calls=[{"id": "1", "type": "function", "function": function}])


QUESTION = say("user", " größer <5> & {{ 1 }} 😀\r\n")
# What a client sends, and the same for transformers where that differs.
CASES = [
    ({"messages": [QUESTION]}, {}),
    ({"messages": [say("system", ""), QUESTION, say("assistant", "8"), say("user", "?")]}, {}),
    ({"messages": [say("user", "x", name="ada", refusal=None)]}, {}),
    ({"messages": [QUESTION, say("assistant", "8", reasoning="hm"), QUESTION]}, {}),
    ({"messages": [QUESTION], "add_generation_prompt": False}, {}),
    ({"messages": [QUESTION, say("assistant", "Step 1: ")], "continue_final_message": True}, {}),
    ({"messages": [QUESTION, say("assistant", "")], "continue_final_message": True}, {}),
    (
        {
            "messages": [QUESTION],
            "chat_template_kwargs": {"enable_thinking": False, "note": {"z": "<ß>", "a": None}},
        },
        {},
    ),
    (
        {"messages": [say("developer", [{"type": "text", "text": t} for t in "ab"]), QUESTION]},
        {"messages": [say("system", "ab"), QUESTION]},
    ),
    (
        {"messages": [QUESTION, called('{"z":"ß<","a":1}') | {"content": None}, say("tool", "3")]},
        {"messages": [QUESTION, called({"z": "ß<", "a": 1}), say("tool", "3")]},
    ),
]

TRANSFORMERS = """
from transformers import AutoTokenizer
result = []
for source, name in data["models"]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    for case in data["cases"]:
        continues = case.get("continue_final_message", False)
        text = tokenizer.apply_chat_template(
            case["messages"],
            chat_template=name,
            tokenize=False,
            add_generation_prompt=case.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            **case.get("chat_template_kwargs", {}),
        )
        result.append([text, tokenizer.encode(text, add_special_tokens=False)])
"""


def folder_with(tmp_path, name, inline=None, **files):
    folder = shutil.copytree(tiny_model(template=None).folder, tmp_path / name)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": inline}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    return str(folder)


def assert_equal_to_transformers(models):
    ours = []
    for source, name in models:
        files = load_files(source)
        options = ModelOptions(chat_template=name)
        template, _ = choose_template(options, files, files.named_tokens, None, source)
        for body, _ in CASES:
            chat = chat_request(body).input
            messages = template_messages(chat.messages)
            text = template.render(TemplateInput(**asdict(chat) | {"messages": messages}))
            ours.append([text, files.vocabulary.encode(text)])
    cases = [body | changes for body, changes in CASES]
    assert ours == run_reference(TRANSFORMERS, {"models": models, "cases": cases})


def test_every_place_a_template_can_be_kept(tmp_path):
    chatml, trimming, rich = TEMPLATES.values()
    listed = [{"name": "other", "template": rich}, {"name": "default", "template": trimming}]
    in_files = {"chat_template.jinja": rich, "additional_chat_templates/other.jinja": trimming}
    named = folder_with(tmp_path, "named", listed)
    files = folder_with(tmp_path, "files", chatml, **in_files)
    inline = folder_with(tmp_path, "inline", chatml)
    assert_equal_to_transformers(
        [(inline, None), (named, None), (named, "other"), (files, None), (files, "other")]
    )


def test_a_real_model_from_the_hub():
    try:
        load_files(DEFAULT_MODEL)
    except HubUnreachable as error:
        unavailable(str(error))
    assert_equal_to_transformers([(DEFAULT_MODEL, None)])


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('Roles must alternate') }}",
        "{{ messages[0].content + 1 }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_a_400(source):
    with pytest.raises(GatewayError) as caught:
        ChatTemplate(source, {}).render(TemplateInput([QUESTION]))
    assert (caught.value.status, caught.value.param) == (400, "messages")


@pytest.mark.parametrize(("skipped", "role"), [("developer", "system"), ("tool", "developer")])
def test_a_developer_message_keeps_its_role_only_if_the_template_shows_it(skipped, role):
    source = (
        "{% set roles = ['developer'] %}{% for m in messages if m.role != '" + skipped + "' %}"
        "{{ m.role }}:{{ m.content }}{% endfor %}"
    )
    assert ChatTemplate(source, {}).render(TemplateInput([say("developer", "x")])) == f"{role}:x"


def test_a_template_that_reads_only_parts_gets_its_text_as_one():
    source = "{% for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}"
    assert ChatTemplate(source, {}).render(TemplateInput([say("user", "Hi")])) == "[Hi]"


def test_files_saved_on_windows_read_the_same(tmp_path):
    source = TEMPLATES["trimming"]
    folder = tmp_path / folder_with(tmp_path, "windows", **{"chat_template.jinja": source})
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    files = load_files(str(folder))
    assert files.templates == {"default": source}
    assert files.vocabulary.encode("Hello") == tiny_model().encode("Hello")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_broken_file_is_named(tmp_path, name):
    with pytest.raises(SetupError, match=name):
        load_files(folder_with(tmp_path, "broken", **{name: "{"}))


def test_no_spelling_survives_the_guard_and_marks_come_out_again():
    controls = ["<s>", "<<s>>", "[A]"]
    value = {"<s>": ["<<s>> [A][A]", f"<{MARK}s>", 1]}
    broken = json.dumps(Guard(controls, ZERO_WIDTH_SPACE).protect(value), ensure_ascii=False)
    assert not any(control in broken for control in controls)
    assert json.loads(broken.replace(ZERO_WIDTH_SPACE, "")) == value
    marked = json.dumps(Guard(controls, MARK).protect(value), ensure_ascii=False)
    assert not any(control in marked for control in controls)
    assert json.loads(unmark(marked)) == value


def test_sentencepiece_text_gains_no_space_where_it_is_encoded_apart(tmp_path):
    pieces = ["<s>", "▁", "a", "<", "s", ">", *(f"<0x{byte:02X}>" for byte in range(256))]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab = {piece: id for id, piece in enumerate(pieces)}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    vocabulary = Vocabulary(tmp_path / "tokenizer.json")
    assert vocabulary.encode_plain("a<s>", first=True) == [1, 2, 3, 4, 5]
    assert vocabulary.encode_plain("a<s>", first=False) == [2, 3, 4, 5]
    assert [vocabulary.bytes_of(id) for id in (0, 1, 6 + 0xE2, 999)] == [
        b"<s>",
        b" ",
        b"\xe2",
        None,
    ]


@pytest.mark.parametrize(
    ("source", "variables"),
    [
        ("{% if not thinking is defined %}{% endif %}", {"thinking": False}),
        ("{{ thinking is undefined }}{{ thinking_effort is none }}", {"thinking_effort": "none"}),
        ("{{ thinking is undefined }}", {"thinking": False}),
        ("{{ enable_thinking }}", {"enable_thinking": False, "thinking": None}),
        ("{% if messages[0].thinking is defined %}{% endif %}", {"reasoning_effort": None}),
    ],
)
def test_an_effort_reaches_only_the_variables_that_a_template_takes(source, variables):
    given = ChatTemplate(source, {}).effort("none")
    assert {name: given.get(name) for name in variables} == variables
