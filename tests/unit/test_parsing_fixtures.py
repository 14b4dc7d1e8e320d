"""The public fixtures of canitoolcall, read where it is installed and judged by its own checks."""

import random
from collections import Counter
from pathlib import Path

import pytest

from gateway.raw.parsing import FAMILIES, Parser
from tests.support.reference import run_reference

DOC = Path(__file__).parents[2] / "docs" / "families.md"
OURS = {
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen-xml",
    "llama": "llama3",
    "mistral": "mistral",
    "deepseek": "deepseek",
    "gpt-oss": "gpt-oss",
    "glm": "glm",
    "kimi": "kimi",
    "gemma4": "gemma4",
}
# Other formats that canitoolcall files under the same families.
OWN_FAMILIES = {"meta-llama/Llama-4": "llama4", "moonshotai/Kimi-K3": "kimi-k3"}

LOAD = """
    import json
    from canitoolcall.fixtures import default_fixtures_dir, iter_fixture_files, read_jsonl

    root = default_fixtures_dir()
    prompts = {
        model["repo"]: model["default_generation_prompt"]
        for path in root.glob("*/family.json")
        for model in json.loads(path.read_bytes())["reference_models"]
    }
    result = [
        {"generation_prompt": prompts[fixture["models"][0]], **fixture}
        for path in iter_fixture_files([root])
        for _, fixture in read_jsonl(path)
    ]
"""
JUDGE = """
    from canitoolcall.checks import case_status, run_checks
    from canitoolcall.fixtures import load_families, load_fixtures
    from canitoolcall.results import Observation, ParseResult

    families, result = load_families(), {}
    for fixture in load_fixtures():
        if fixture.id in data:
            whole, *splits = map(ParseResult.from_dict, data[fixture.id])
            streams = dict(zip(["one", "token", "rand:1:8"], [whole, *splits]))
            rows = run_checks(fixture, families[fixture.family], Observation(whole, streams))
            result[fixture.id] = case_status(rows).value
"""


def family_of(fixture):
    own = [name for start, name in OWN_FAMILIES.items() if fixture["models"][0].startswith(start)]
    return own[0] if own else OURS[fixture["family"]]


def parse(fixture, sizes):
    tools = [tool["function"] for tool in fixture["tools"]]
    parser = Parser(FAMILIES[family_of(fixture)], tools, fixture["generation_prompt"])
    text, pieces = fixture["raw_output"], []
    while text:
        size = sizes()
        pieces += parser.feed(text[:size])
        text = text[size:]
    pieces += parser.finish("truncated" in fixture["tags"])
    result = {"content": "", "reasoning": "", "tool_calls": []}
    for kind, text in pieces:
        if kind == "call":
            result["tool_calls"].append({"name": text, "arguments_raw": ""})
        elif kind == "arguments":
            result["tool_calls"][-1]["arguments_raw"] += text
        else:
            result[kind] += text
    result["reasoning_content"] = result.pop("reasoning")
    return result | {"exception": parser.problem and f"Problem: {parser.problem}"}


@pytest.fixture(scope="module")
def runs():
    """Each fixture, with its parses (whole, by character, at random) and its verdict."""
    rng = random.Random(1)
    fixtures = run_reference(LOAD)
    splits = (lambda: 10**6, lambda: 1, lambda: rng.randint(1, 12))
    parses = {fixture["id"]: [parse(fixture, sizes) for sizes in splits] for fixture in fixtures}
    verdicts = run_reference(JUDGE, parses)
    return [(fixture, parses[fixture["id"]], verdicts[fixture["id"]]) for fixture in fixtures]


def outcome(fixture, parsed, verdict):
    """The verdict, or which of the two deliberate differences explains a miss."""
    if verdict in ("pass", "soft_pass"):
        return verdict
    calls, expected = parsed["tool_calls"], fixture.get("expected")
    if "truncated" in fixture["tags"] and calls and not parsed["exception"]:
        finished = [call["name"] for call in (expected["tool_calls"] if expected else calls[:-1])]
        last = calls[-1]["arguments_raw"]
        unrepaired = not last.endswith("}") or fixture["raw_output"].endswith(last)
        if unrepaired and [call["name"] for call in calls[:-1]] == finished:
            return "cut"
    return "refused" if parsed["exception"] and not expected else "unexplained"


def test_every_split_gives_the_same_parse(runs):
    assert [fixture["id"] for fixture, (a, b, c), _ in runs if not a == b == c] == []


def test_every_miss_is_deliberate(runs):
    misses = {
        fixture["id"]: parses[0]
        for fixture, parses, verdict in runs
        if outcome(fixture, parses[0], verdict) == "unexplained"
    }
    assert misses == {}


def test_the_docs_give_the_rates_and_name_each_miss(runs):
    doc, counts = (
        DOC.read_text(),
        {name: Counter() for name in [*OURS.values(), *OWN_FAMILIES.values()]},
    )
    unnamed = []
    for fixture, parses, verdict in runs:
        result = outcome(fixture, parses[0], verdict)
        counts[family_of(fixture)][result] += 1
        if "pass" not in result and f"`{fixture['id'].partition('/')[2]}`" not in doc:
            unnamed.append((result, fixture["id"]))
    rows = []
    for name, count in counts.items():
        passed = count["pass"] + count["soft_pass"]
        rows.append(
            f"| `{name}` | {passed} of {count.total()} ({passed / count.total():.0%}) "
            f"| {count['soft_pass']} | {count['cut']} | {count['refused']} |"
        )
    print(*rows, sep="\n")
    assert not unnamed, str(unnamed)
    assert "\n".join(rows) in doc
