"""What real Ollama servers said of the probe model, with a context of 256 tokens."""

import pytest

from tests.live.probe_model import TEMPLATE
from tests.recorded import probe
from tests.recorded.test_llamacpp import (
    CONTEXT,
    UNSCORED_RESULTS,
    assert_asks_as_recorded,
    assert_invents_nothing,
    both_ways,
    named,
    result,
)
from tests.recorded.test_llamacpp import RESULTS as LLAMACPP_RESULTS
from tests.support.backends.ollama import Ollama
from tests.support.recordings import assert_agrees, load, records, replayed
from tests.support.served import PLAIN, serve_many

OLD, NEW = "0.24.0", "0.32.14"
VERSIONS = {version: load(f"ollama-{version}") for version in (OLD, NEW)}
DISCOVERY = ("version", "tags", "show")
NAMES = ("gateway-probe:latest",)
RESULTS = {name: one for name, one in LLAMACPP_RESULTS.items() if name != "ignore-eos"}

both_versions = pytest.mark.parametrize("version", VERSIONS)


class Recorded(Ollama):
    """Describes itself with the real server's words."""

    def __init__(self, version):
        super().__init__(version, names=NAMES, model=probe.Model())

    def routes(self):
        rows = [VERSIONS[self.version][name] for name in DISCOVERY]
        return {
            "{method} {path}".format(**row["request"]): (
                lambda body, row=row: records(row["response"])[0]
            )
            for row in rows
        }


@pytest.fixture(scope="module")
def fleet():
    models = {version: Recorded(version) for version in VERSIONS}
    models |= {f"{one}-unscored": (Recorded(one), {"nan_check": False}) for one in VERSIONS}
    with serve_many(models, context_length=CONTEXT, **PLAIN) as fleet:
        yield fleet


def replay(served, row, **fields):
    asked = row["request"]["body"]
    served.backend.play(replayed(row))
    fields = {"max_tokens": asked["options"]["num_predict"], "stream": asked["stream"]} | fields
    return served.complete(temperature=0, **fields)


@both_versions
@both_ways
@pytest.mark.parametrize("name", RESULTS)
def test_recorded_answers(fleet, version, stream, name):
    served, row = fleet[version], named(VERSIONS[version], name, stream)
    assert result(replay(served, row)) == RESULTS[name]
    assert_asks_as_recorded(served, row)


@both_versions
@both_ways
@pytest.mark.parametrize("name", UNSCORED_RESULTS)
def test_recorded_answers_without_logprobs(fleet, version, stream, name):
    served, row = fleet[f"{version}-unscored"], VERSIONS[version][f"unscored-{name}-stream"]
    assert result(replay(served, row, stream=stream)) == UNSCORED_RESULTS[name]
    assert_asks_as_recorded(served, row)
    assert served.backend.call.body["logprobs"] is False


@both_versions
@both_ways
@pytest.mark.parametrize("count", [0, 1, 2])
def test_logprobs_and_their_alternatives(fleet, version, stream, count):
    row = named(VERSIONS[version], "alternatives", stream)
    (entry,) = replay(fleet[version], row, logprobs=count).choice.logprobs
    top = {one["token"]: round(one["logprob"], 3) for one in entry["top_logprobs"]}
    assert top == dict([(" one", -0.001), ("}", -8.001)][: max(1, count)])


@both_versions
@both_ways
def test_an_answer_that_it_drops_for_repeating(fleet, version, stream):
    row = named(VERSIONS[version], "repeating", stream)
    assert "repeating itself" in replay(fleet[version], row).error["message"]


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (OLD, "invalid JSON schema in format"),
        (NEW, '"json_schema": JSON schema conversion failed:'),
    ],
)
def test_a_schema_that_it_cannot_use(fleet, version, reason):
    answer = replay(fleet[version], VERSIONS[version]["bad-schema"])
    assert answer.status == 400
    assert answer.error["message"] == f"The backend refused the request: {reason}"


@both_versions
def test_a_model_that_has_gone(fleet, version):
    assert result(replay(fleet[version], VERSIONS[version]["unknown-model"])) == "backend_error"


def test_the_models_own_template_is_used_where_it_is_shown(fleet):
    assert records(VERSIONS[NEW]["show"]["response"])[0]["template"] == TEMPLATE
    served = fleet[NEW]
    assert served.chat("Hi").status == 200
    assert served.backend.call.prompt == "[INST] Hi [/INST]"
    assert "--tokenizer" in fleet[OLD].chat("Hi").error["message"]


def essentials(record):
    if isinstance(record, str) or "error" in record:
        return record
    entries = [
        (one["token"], one["bytes"], round(one["logprob"]), len(one.get("top_logprobs", ())))
        for one in record.get("logprobs", ())
    ]
    counts = ("prompt_eval_count", "eval_count")
    return [record.get(name) for name in ("response", "done", "done_reason", *counts)], entries


@both_versions
def test_the_scripted_server_generates_like_the_real_one(version):
    with Ollama(version, names=NAMES, model=probe.Model()) as backend:
        backend.play_by(probe.says)
        for name, row in VERSIONS[version].items():
            if name not in (*DISCOVERY, "bad-schema"):  # it has no schema compiler
                assert_agrees(backend, row, essentials, unread=[".eval_duration"])  # absent at 0


@both_versions
@pytest.mark.parametrize("name", DISCOVERY)
def test_the_scripted_server_describes_itself_like_the_real_one(version, name):
    with Ollama(version, names=NAMES) as backend:
        assert_invents_nothing(backend, VERSIONS[version][name])
