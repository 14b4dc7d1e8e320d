"""What real TGI said to bare requests about the probe model, on the script and on the gateway."""

import json
import re

import pytest

from tests.live import probe_model
from tests.support import recordings
from tests.support.backends.script import NAN, special
from tests.support.backends.tgi import Tgi
from tests.support.model import END_OF_TEXT
from tests.support.served import PLAIN, serve, serve_many

VERSIONS = {"2.4.1": "2.4.1", "3.3.7": "3.3.6-dev0"}  # as tagged, and as it calls itself
RECORDED = {tag: recordings.load(f"tgi-{tag}") for tag in VERSIONS}
END = special(probe_model.EOS, ends=True)
COUNT = [" one", " two", " three", " four", " five", END]


def in_bytes(text):
    return [bytes([byte]) for byte in text.encode()]


def chinese(prompt):
    sentence = [*in_bytes(probe_model.CHINESE[:-1]), "。"]
    return sentence[3 * len(prompt.rpartition("。")[2]) :] + sentence * 100


def probe(call):
    """The probe model's answers, as a script."""
    if call.grammar:
        return [call.grammar, END]
    if "。" in call.prompt:
        return chinese(call.prompt)
    return {
        "count": COUNT,
        "count one": COUNT[1:],
        "leak": [" left", special(probe_model.BOS), " right", END],
        "broken": ["a", *in_bytes("\ufffd"), END],
        "poison": [special(END_OF_TEXT, logprob=NAN)] * 9,
        "x": [END],
    }[call.prompt]


def essentials(record):
    """Counts of the prompt are left out, since the scripted engine has another tokenizer."""
    if isinstance(record, str):
        return record.partition(": invalid")[0]
    if isinstance(record, list):
        return None
    if "error" in record:
        return re.sub(r"\d+ `inputs`", "", record["error"]), record["error_type"]
    details = record.get("details") or {}
    tokens = [record["token"]] if "token" in record else details.get("tokens", [])
    tops = [record["top_tokens"]] if "top_tokens" in record else details.get("top_tokens", [])
    return (
        [record.get(name) for name in ("generated_text", "index", "version", "max_total_tokens")],
        [details.get(name) for name in ("finish_reason", "generated_tokens", "seed")],
        [(one["text"], one["special"]) if one["logprob"] is not None else None for one in tokens],
        [len(top) for top in tops],
    )


def cases(wanted):
    return [(tag, name) for tag, rows in RECORDED.items() for name in rows if wanted(name)]


# Only a SentencePiece tokenizer garbles text, so those cases are replayed below and not scripted.
@pytest.mark.parametrize(("tag", "name"), cases(lambda name: "garbled" not in name))
def test_the_scripted_engine_answers_like_the_real_one(tag, name):
    with Tgi(VERSIONS[tag], info={"model_pipeline_tag": None}, scores=True) as backend:
        backend.play_by(probe)
        recordings.assert_agrees(backend, RECORDED[tag][name], essentials)


def test_bare_tgi_starts_again_after_a_round_that_ends_inside_a_character():
    details = json.loads(RECORDED["3.3.7"]["rounds"]["response"]["body"])["details"]
    ids = [token["id"] for token in details["tokens"]]
    assert len(ids) == 2048 and ids[:1024] == ids[1024:]


class WithProbeTokenizer(Tgi):
    """Finds the recorded ids in the probe model's files, and has no tokenizer of its own."""

    def routes(self):
        return {"GET /info": self._info}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = str(probe_model.write(tmp_path_factory.mktemp("model")))
    models = {
        tag: WithProbeTokenizer(version, info={"model_id": folder})
        for tag, version in VERSIONS.items()
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


RESULTS = {
    "end-token": (" one two three four five", "stop"),
    "end-token-at-limit": (" one two three four five", "stop"),
    "limit": (" one two", "length"),
    "stop": (" one ", "stop"),
    "stop-inside-token": (" one ", "stop"),
    "special-token": (" left right", "stop"),
    "cut-character": ("春天", "length"),
    "replacement-character": ("a\ufffd", "stop"),
    "garbled-emoji": ("🎲 ok", "stop"),
    "garbled-chinese": ("的花。", "length"),
    "empty": "empty_output",
    "nan": "nan_output",
    "tiny-temperature": "nan_output",
    "anchored-regex": "backend_error",
    "top-p-1": "invalid_request",
    "null-flag": "invalid_request",
    "six-alternatives": "unsupported_parameter",
    "past-context": "context_length_exceeded",
}


@pytest.mark.parametrize(
    ("tag", "name"), cases(lambda name: name.removesuffix("-stream") in RESULTS)
)
def test_the_gateway_reads_the_real_reply(fleet, tag, name):
    served, row = fleet[tag], RECORDED[tag][name]
    asked = row["request"]["body"]["parameters"]
    served.backend.play(recordings.replayed(row))
    answer = served.complete(
        max_tokens=asked.get("max_new_tokens"),
        stop=asked.get("stop"),
        stream=name.endswith("-stream"),
    )
    result = answer.error["code"] if answer.error else answer.outcome
    assert result == RESULTS[name.removesuffix("-stream")]


def test_the_five_failures_on_the_bare_server():
    rows = recordings.load("tgi-3.3.7-smollm2")
    said = {name: recordings.records(row["response"])[0] for name, row in rows.items()}
    assert said["no-template"]["generated_text"] == ""
    assert rows["open-regex"]["response"]["status"] == 200
    assert "Code:" not in said["open-regex"]["generated_text"]
    assert said["stop"]["generated_text"] == " 5, 6, 7"
    assert "model_dtype" not in said["info"] and rows["null-flag"]["response"]["status"] == 422
    # In float32 the logits overflow only at a far lower temperature than in float16.
    assert said["temperature-1e-4"]["generated_text"]
    assert said["temperature-1e-40"]["generated_text"] == ""
    assert {one["logprob"] for one in said["temperature-1e-40"]["details"]["tokens"]} == {None}


@pytest.mark.parametrize("stream", [False, True])
def test_flan_t5_gives_tgis_own_text(stream):
    rows = recordings.load("tgi-3.3.7-flan-t5")
    row = rows["translate-stream" if stream else "translate"]
    info = {"model_id": "/data/model", "model_pipeline_tag": "text2text-generation"}
    with serve(Tgi(info=info), **PLAIN) as served:
        served.backend.play(recordings.replayed(row))
        own_text = recordings.records(row["response"])[-1]["generated_text"]
        assert served.complete(stream=stream).text == own_text == "Das Haus ist kleine."
