"""What real llama.cpp servers said of the probe model, with a context of 256 tokens."""

import pytest

from gateway.config.settings import ModelOptions
from gateway.upstream.replica import Replica
from tests.live.probe_model import TEMPLATE
from tests.recorded import probe
from tests.support.backends.llamacpp import LlamaCpp, Router
from tests.support.recordings import assert_agrees, load, outline, records, replayed, send
from tests.support.served import PLAIN, serve_many

BUILDS = {build: load(f"llamacpp-{build}") for build in ("b9222", "xllamacpp")}
SPECULATIVE = load("llamacpp-b9222-speculative")
ROUTER = load("llamacpp-b9222-router")
DISCOVERY = ("props", "models", "slots")
CONTEXT = 256


class Recorded(LlamaCpp):
    """Describes itself with the real server's words."""

    def __init__(self, rows):
        super().__init__(model=probe.Model())
        self._rows = [rows[name] for name in DISCOVERY]

    def routes(self):
        said = {
            f"GET {row['request']['path']}": lambda body, row=row: records(row["response"])[0]
            for row in self._rows
        }
        # Its special tokens are not needed: the real replies flag them by having no text.
        return super().routes() | said | {"POST /detokenize": lambda body: {"content": ""}}

    def understand(self, call):
        call.stream = call.body["stream"]


@pytest.fixture(scope="module")
def fleet():
    rows = BUILDS | {"speculative": BUILDS["b9222"] | SPECULATIVE}
    models = {name: Recorded(one) for name, one in rows.items()}
    models |= {
        f"{name}-unscored": (Recorded(BUILDS[name]), {"nan_check": False}) for name in BUILDS
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


def replay(served, row, **fields):
    asked = row["request"]["body"]
    served.backend.play(replayed(row))
    fields = {"max_tokens": asked["n_predict"], "stream": asked["stream"]} | fields
    return served.complete(temperature=0, **fields)


def result(answer):
    return answer.error["code"] if answer.error else (*answer.outcome, answer.counts[1])


def named(rows, name, stream):
    return rows[name + "-stream" * stream]


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
both_builds = pytest.mark.parametrize("build", BUILDS)

# The text, the finish reason and the tokens generated; or the error.
RESULTS = {
    "end": (" four five", "stop", 3),
    "length": (" one two", "length", 2),
    "character": ("🎲 ok", "stop", 6),
    "cut": ("", "length", 2),
    "replacement": ("a\ufffd", "stop", 5),
    "replacement-at-the-limit": ("a\ufffd", "length", 4),
    "special": (" left right", "stop", 4),
    "ignore-eos": (" five}}", "length", 3),
    "empty": "empty_output",
    "nan": "nan_output",
    "overflow": "context_length_exceeded",
}
UNSCORED_RESULTS = {
    "character": ("🎲 ok", "stop", 6),
    "cut": ("a", "length", 3),
    "replacement": ("a\ufffd", "length", 4),
    "special": (" left right", "stop", 4),
}


def assert_asks_as_recorded(served, row):
    """Else the recorded reply would prove nothing."""
    assert served.backend.call.body | {"prompt": ""} == row["request"]["body"] | {"prompt": ""}


@both_builds
@both_ways
@pytest.mark.parametrize("name", RESULTS)
def test_recorded_answers(fleet, build, stream, name):
    served, row = fleet[build], named(BUILDS[build], name, stream)
    answer = replay(served, row, ignore_eos=name == "ignore-eos")
    assert result(answer) == RESULTS[name]
    assert_asks_as_recorded(served, row)


@both_builds
@both_ways
@pytest.mark.parametrize("name", UNSCORED_RESULTS)
def test_recorded_answers_without_logprobs(fleet, build, stream, name):
    served, row = fleet[f"{build}-unscored"], BUILDS[build][f"unscored-{name}-stream"]
    assert result(replay(served, row, stream=stream)) == UNSCORED_RESULTS[name]
    assert_asks_as_recorded(served, row)
    assert served.backend.call.body["n_probs"] == 0


@both_builds
@both_ways
def test_logprobs_and_their_alternatives(fleet, build, stream):
    row = named(BUILDS[build], "alternatives", stream)
    (entry,) = replay(fleet[build], row, logprobs=2).choice.logprobs
    top = {one["token"]: round(one["logprob"], 3) for one in entry["top_logprobs"]}
    assert (entry["token"], top) == (" one", {" one": -0.001, "}": -8.001})


@both_builds
def test_cached_tokens_are_the_prompts_and_not_the_slots(fleet, build):
    def cached(name, **fields):
        usage = replay(fleet[build], BUILDS[build][name], **fields).usage
        return usage["prompt_tokens_details"]["cached_tokens"]

    # The first was asked of a fresh server, and the second straight after it.
    assert (cached("end"), cached("end-stream")) == (0, 1)
    assert cached("end-stream", stop=" five") == 1


@both_ways
def test_bytes_that_are_not_utf8_are_not_the_replicas_fault(fleet, stream):
    served = fleet["b9222"]
    for _ in range(4):
        assert (
            "not UTF-8"
            in replay(served, named(BUILDS["b9222"], "not-utf8", stream)).error["message"]
        )
    assert served.gateway.metric("gateway_replicas", model="b9222", state="healthy") == 1
    answer = replay(fleet["xllamacpp"], named(BUILDS["xllamacpp"], "not-utf8", stream))
    assert answer.text == "\ufffd\ufffd"


@pytest.mark.parametrize(
    ("build", "name", "code"),
    [
        ("b9222", "bad-grammar", "format_violation"),  # it drops the grammar in silence
        ("xllamacpp", "bad-grammar", "invalid_request"),
        ("b9222", "bad-id", "invalid_request"),
    ],
)
def test_what_it_cannot_use(fleet, build, name, code):
    wanted = {"type": "regex", "value": "yes|no"}
    assert result(replay(fleet[build], BUILDS[build][name], response_format=wanted)) == code


@both_ways
def test_drafted_tokens_are_served_but_their_logprobs_are_not(fleet, stream):
    served, row = fleet["speculative"], named(SPECULATIVE, "drafted", stream)
    assert result(replay(served, row)) == ("春天", "length", 6)
    for count in (0, 2):
        refused = replay(served, row, logprobs=count)
        assert refused.failure == (400, "unsupported_parameter")
        assert "--spec-type" in refused.error["message"]
    assert served.gateway.stderr.count("Start llama-server without --spec-type") == 1


@both_builds
async def test_what_is_learnt_from_a_server(build):
    with Recorded(BUILDS[build]) as backend:
        replica = Replica(backend.url, ModelOptions())
        await replica.check()
    facts = replica.dialect.facts
    assert (facts.model_id, facts.context, facts.template) == ("gateway-probe", CONTEXT, TEMPLATE)
    assert (facts.bos, facts.eos, replica.dialect.advice()) == ("<s>", "</s>", [])


def essentials(record):
    if error := record.get("error"):
        return error | {"message": error["message"].rstrip("\ufffd")}
    progress = record.get("prompt_progress")
    if progress:  # its count of predicted tokens may still be the last call's
        return progress | {"time_ms": 0}, record["tokens"]
    entries = record.get("completion_probabilities", ())
    return record | {"completion_probabilities": [rounded(entry) for entry in entries]}


def rounded(entry):
    logprob = entry["logprob"] and round(entry["logprob"])
    return entry | {"logprob": logprob, "top_logprobs": len(entry["top_logprobs"])}


def assert_scripted_agrees(backend, row):
    backend.play_by(probe.says)
    first = records(row["response"])[0]
    progress = first.get("prompt_progress", {})
    backend.cached_tokens = first.get("timings/cache_n", progress.get("cache"))
    # Among NaN, the alternatives are any tokens at all, and some have no bytes.
    unread = [".completion_probabilities[].top_logprobs[].bytes[]"] * row["name"].startswith("nan")
    assert_agrees(backend, row, essentials, unread)


@both_builds
def test_the_scripted_server_generates_like_the_real_one(build):
    with LlamaCpp(build=build, model=probe.Model(), context=CONTEXT) as backend:
        for name, row in BUILDS[build].items():
            # It has no grammar parser, and a vocabulary of its own.
            if name not in (*DISCOVERY, "bad-grammar", "tokenize", "detokenize"):
                assert_scripted_agrees(backend, row)


def test_the_scripted_server_drafts_like_the_real_one():
    with LlamaCpp(drafts=True, model=probe.Model(), context=CONTEXT) as backend:
        assert_agrees(backend, SPECULATIVE["slots"], lambda slots: slots)
        for name in ("drafted", "drafted-stream"):
            assert_scripted_agrees(backend, SPECULATIVE[name])


def assert_invents_nothing(backend, row):
    """A description may leave out what the gateway does not read."""
    scripted = send(backend.url, row["request"])
    assert scripted["status"] == row["response"]["status"]
    assert outline(records(scripted)) <= outline(records(row["response"]))


@both_builds
@pytest.mark.parametrize("name", [*DISCOVERY, "tokenize", "detokenize"])
def test_the_scripted_server_describes_itself_like_the_real_one(build, name):
    row = BUILDS[build][name]
    if name == "detokenize":
        row = row | {"request": row["request"] | {"body": {"tokens": [1]}}}
    with LlamaCpp(build=build) as backend:
        assert_invents_nothing(backend, row)


def test_the_scripted_router_answers_like_the_real_one():
    names = ("gateway-probe", "other")
    with Router(names, model=probe.Model(), context=CONTEXT) as backend:
        for name, row in ROUTER.items():  # in order, since asking about a model loads it
            if name in ("unknown-model", "no-model", "end"):
                assert_scripted_agrees(backend, row)
            else:
                assert_invents_nothing(backend, row)
            if name.startswith("models"):
                assert states(send(backend.url, row["request"])) == states(row["response"])


def states(listing):
    cards = records(listing)[0]["data"]
    return [(card["id"], card["status"]["value"], "meta" in card) for card in cards]
