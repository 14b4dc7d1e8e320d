"""The texts of vLLM's own tool-parser tests, from the file that `VLLM_VECTORS` names.

`scripts/record_vllm_vectors.py` makes that file from a checkout of vLLM.
"""

import json
import os
import re
from itertools import filterfalse
from pathlib import Path

import pytest

from gateway.raw.parsing import FAMILIES
from gateway.raw.parsing.syntax import NAME
from tests.unit.test_parsing import parse

DOC = Path(__file__).parents[2] / "docs" / "families.md"


def decoded(calls):
    """5.0 is 5, as in JSON, but true is not 1."""

    def number(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    loaded = [[name, json.loads(text or "{}", parse_float=number)] for name, text in calls]
    return json.dumps(loaded, sort_keys=True)


def is_usable(vector):
    """Whether vLLM's own result has only calls that a client could run, and leaks no marker."""
    content = (vector["content"] or "").rpartition("</think>")[2]
    if any(marker in content for marker in FAMILIES[vector["family"]].reserved):
        return False
    try:
        calls = json.loads(decoded(vector["calls"]))
    except ValueError:
        return False
    return all(re.fullmatch(NAME, name) and isinstance(given, dict) for name, given in calls)


def ours(vector):
    """Many tests offer no tools, so each that vLLM finds is offered too, with no schema."""
    found = {name: {"name": name} for name, _ in vector["calls"] if re.fullmatch(NAME, name)}
    tools = found | {tool["name"]: tool for tool in vector["tools"]}
    return parse(vector["text"], vector["family"], [*tools.values()] or [{"name": "unused"}])


def agrees(vector, parsed):
    """Most of vLLM's parsers drop the text after a call, and leave a thought to another parser."""
    if parsed.problem or decoded(parsed.calls) != decoded(vector["calls"]):
        return False
    theirs = (vector["content"] or "").rpartition("</think>")[2].split()
    words = parsed.content.split()
    return theirs == (words[: len(theirs)] if parsed.calls else words)


@pytest.fixture(scope="module")
def vectors():
    if not (path := os.environ.get("VLLM_VECTORS")):
        pytest.skip("VLLM_VECTORS names no file")
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_docs_give_the_rate_and_name_each_miss(vectors):
    doc, usable = DOC.read_text(), list(filter(is_usable, vectors))
    misses = [one["test"] for one in usable if not agrees(one, ours(one))]
    names = {test.rpartition("::test_")[2].partition("[")[0] for test in misses}
    assert [name for name in names if f"`{name}`" not in doc] == []
    assert f"{len(usable) - len(misses)} of {len(usable)} " in doc
    assert f"other {len(vectors) - len(usable)} " in doc


def test_where_vllms_result_is_unusable_ours_is_a_refusal_or_clean(vectors):
    for vector in filterfalse(is_usable, vectors):
        parsed = ours(vector)
        assert parsed.problem or is_usable(vector | vars(parsed)), vector["test"]
