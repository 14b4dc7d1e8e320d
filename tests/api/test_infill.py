"""`suffix`: each family's layout is found from the vocabulary."""

import json

import pytest

from tests.support.backends.script import special
from tests.support.backends.tgi import Tgi
from tests.support.model import TinyModel
from tests.support.served import PLAIN, serve_many

# Each family's markers, whether its tokenizer flags them as special, and its prompt for P and S.
FAMILIES = {
    "qwen": (
        "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_sep|>",
        False,
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
    ),
    "starcoder": (
        "<fim_prefix> <fim_suffix> <fim_middle> <file_sep>",
        True,
        "<fim_prefix>P<fim_suffix>S<fim_middle>",
    ),
    "deepseek": (
        "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>",
        False,
        "<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
    ),
    "codellama": ("▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>", True, "<PRE> P <SUF>S <MID>"),
    "codestral": ("[SUFFIX] [PREFIX] [MIDDLE]", True, "[SUFFIX]S[PREFIX]P"),
}


def code_model(markers, are_special):
    model = TinyModel()
    file = model.folder / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    first, added = len(tokenizer["model"]["vocab"]), tokenizer["added_tokens"]
    for id, marker in enumerate(markers.split(), first):
        added.append(added[0] | {"id": id, "content": marker, "special": are_special})
    file.write_text(json.dumps(tokenizer))
    return model


@pytest.fixture(scope="module")
def fleet():
    models = {name: Tgi(model=code_model(*family[:2])) for name, family in FAMILIES.items()}
    with serve_many(models | {"prose": Tgi()}, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layout_and_a_marker_that_ends_the_insertion(fleet, family, stream):
    served, (markers, is_special, prompt) = fleet[family], FAMILIES[family]
    last = markers.split()[-1].removeprefix("▁")
    served.backend.play("x = 1", special(last) if is_special else last, "more")
    assert served.complete("P", suffix="S", stream=stream).outcome == ("x = 1", "stop")
    assert served.backend.calls[0].body["inputs"] == prompt


def test_a_marker_in_the_callers_code_stays_text(fleet):
    served = fleet["qwen"]
    served.complete("a = '<|fim_middle|>'", suffix="{suffix} <|fim_prefix|>")
    sent = served.backend.call.body["inputs"]
    assert [sent.count(marker) for marker in ("<|fim_middle|>", "<|fim_prefix|>")] == [1, 1]
    assert "{suffix}" in sent


def test_an_empty_insertion_is_an_answer(fleet, stream):
    served = fleet["qwen"]
    served.backend.play()
    assert served.complete("P", suffix="S", stream=stream).outcome == ("", "stop")


def test_a_model_without_markers_refuses(fleet):
    answer = fleet["prose"].complete("P", suffix="S")
    assert answer.failure == (400, "unsupported_parameter") and answer.blames("suffix")
