"""Prompt logprobs: exact on every engine that has them, and a clear 400 on the rest."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.answers import Answer
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.ollama import Ollama
from tests.support.backends.script import NAN, Raw, Token
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import BOS, END_OF_TURN, SPECIAL_TOKENS, TOKEN_IDS, TinyModel, tiny_model
from tests.support.served import COMPLETIONS, PLAIN, serve_many

SCORERS = {
    "vllm": lambda **options: Vllm(adapters=["sql"], **options),
    "sglang": lambda **options: SGLang(adapters=["sql"], **options),
    "tgi": lambda **options: Tgi("2.4.1", **options),
}
PROMPT = "Hello world cat"
PIECES = ["Hello", " world", " cat"]
NULL = 1.0  # stands for null, since no logprob is positive


class Altered(TinyModel):
    """The tiny model with BOS, after `alter` has changed its tokenizer.json."""

    def __init__(self, alter):
        super().__init__(adds_bos=True)
        path = self.folder / "tokenizer.json"
        alter(content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))
        self._tokenizer = Tokenizer.from_file(str(path)).compile()


def space_before_the_first_word(tokenizer):
    """As SentencePiece models such as Llama 2 and Mistral have it."""
    space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False}
    steps = [space, tokenizer["pre_tokenizer"]]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def a_token_after_the_text(tokenizer):
    tokenizer["post_processor"]["single"].append({"SpecialToken": {"id": BOS, "type_id": 0}})


class ScriptedScores(Vllm):
    scores = None

    def score(self, ids):
        return self.scores or super().score(ids)


class NoAlternatives(SGLang):
    def understand(self, call):
        call.body["top_logprobs_num"] = 0
        super().understand(call)


@pytest.fixture(scope="module")
def fleet():
    spaced = Altered(space_before_the_first_word)
    models = {}
    for name, make in SCORERS.items():
        models[name] = make()
        models[f"{name}-bos"] = make(model=tiny_model(adds_bos=True))
        models[f"{name}-spaced"] = make(model=spaced)
        models[f"{name}-cached"] = (make(), {"cache": "all"})
    with_tokenizer = {"tokenizer": str(tiny_model().folder)}
    models |= {
        "scripted": ScriptedScores(),
        "no-alternatives": NoAlternatives(),
        "tgi-3": Tgi(),
        "tgi-appends": Tgi("2.4.1", model=Altered(a_token_after_the_text)),
        "tgi-unknown": Tgi("2.4.1", model=tiny_model(adds_bos=True), info={"model_id": "/data"}),
        "llamacpp": (LlamaCpp(), with_tokenizer),
        "ollama": (Ollama(), with_tokenizer),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.fixture(params=SCORERS)
def scorer(request):
    return request.param


class Scored(Answer):
    """OpenAI's schema forbids the nulls that OpenAI itself sends for a prompt's first token."""

    def _add(self, record, streamed):
        for lists in (choice["logprobs"] for choice in record["choices"]):
            if lists["token_logprobs"][:1] == lists["top_logprobs"][:1] == [None]:
                lists["token_logprobs"][0], lists["top_logprobs"][0] = NULL, {}
        super()._add(record, streamed)


def score(served, prompt=PROMPT, **fields):
    asked = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0}
    body = served.body(asked | fields)
    return Scored(served.gateway.http.post(COMPLETIONS, json=body), body)


def column(choice, name):
    return [entry[name] for entry in choice.logprobs]


def alternatives(entry):
    return {one["token"]: one["logprob"] for one in entry["top_logprobs"]}


def backend_scores(scorer, positions):
    """What the scripted engines give the tokens at these places of the model's input."""
    return [-1.5 if scorer == "tgi" else -at for at in positions]


def generate(served, inputs=PROMPT, **parameters):
    parameters = {"decoder_input_details": True, "max_new_tokens": 1} | parameters
    body = {"inputs": inputs, "parameters": parameters}
    return served.gateway.http.post(f"/models/{served.name}/generate", json=body)


def refused(answer, advice):
    return answer.failure == (400, "unsupported_parameter") and advice in answer.error["message"]


@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
@pytest.mark.parametrize(
    ("script", "limit", "generated", "text", "finish"),
    [
        ([" la"], 0, [], "", "length"),
        ([" la"], 1, [" la"], " la", "length"),
        ([], 2, [END_OF_TURN], "", "stop"),
        ([" la"], 5, [" la", END_OF_TURN], " la", "stop"),
        (["a", "#", "b"], 5, ["a", "#"], "a", "stop"),
        ([b"\xe2\x82"], 1, [""], "", "length"),
    ],
    ids=["none", "one", "only the end", "up to the end", "up to a stop", "half a character"],
)
def test_the_lists_hold_the_prompt_and_every_generated_token(
    fleet, scorer, stream, as_ids, script, limit, generated, text, finish
):
    served = fleet[scorer]
    served.backend.play(*script)
    prompt = served.backend.model.encode(PROMPT) if as_ids else PROMPT
    answer = score(served, prompt, max_tokens=limit, stop="#", stream=stream)
    assert answer.outcome == (PROMPT + text, finish)
    assert answer.counts == (3, len(generated))
    choice = answer.choice
    assert column(choice, "token") == PIECES + generated
    scores = [NULL, *backend_scores(scorer, [1, 2])] + [-0.5] * len(generated)
    assert column(choice, "logprob") == scores
    assert column(choice, "offset") == [0, 5, 11, 15, 15 + len(text)][: len(scores)]
    for entry in choice.logprobs[1:]:
        assert alternatives(entry) == {entry["token"]: entry["logprob"]}


def test_an_end_token_as_the_one_generated_token_is_listed(fleet, scorer):
    served = fleet[scorer]
    served.backend.play()
    answer = score(served)
    assert (answer.text, column(answer.choice, "token")) == (PROMPT, [*PIECES, END_OF_TURN])


@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
def test_each_choice_of_a_batch_has_its_own_prompt(fleet, scorer, stream, as_ids):
    served = fleet[scorer]
    prompts = [PIECES, ["a"], ["b", " la"]]
    texts = ["".join(pieces) for pieces in prompts]
    sent = [served.backend.model.encode(text) for text in texts] if as_ids else texts
    answer = score(served, sent, n=2, stream=stream)
    expected = [[*pieces, "Hello"] for pieces in prompts for _ in range(2)]
    assert [column(choice, "token") for choice in answer.choices] == expected
    assert answer.counts == (6, 6)


@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
def test_split_characters_and_markers_in_the_prompt_keep_their_places(fleet, scorer, as_ids):
    served = fleet[scorer]
    text = f"€a🙂{END_OF_TURN} cat"
    answer = score(served, served.backend.model.encode(text) if as_ids else text, max_tokens=0)
    assert answer.text == text
    assert column(answer.choice, "token") == ["", "€", "a", "", "", "", "🙂", END_OF_TURN, " cat"]
    assert column(answer.choice, "offset") == [0, 0, 1, 2, 2, 2, 2, 3, 13]


def test_a_bos_is_listed_only_if_the_caller_wrote_it(fleet, scorer):
    served = fleet[f"{scorer}-bos"]
    ids = served.backend.model.encode(PROMPT)
    added = score(served, max_tokens=0).choice
    assert (column(added, "token"), column(added, "offset")) == (PIECES, [0, 5, 11])
    assert column(added, "logprob") == [NULL, *backend_scores(scorer, [2, 3])]
    for prompt in (BOS + PROMPT, ids):
        written = score(served, prompt, max_tokens=0).choice
        assert (written.text, column(written, "token")) == (BOS + PROMPT, [BOS, *PIECES])
        assert column(written, "logprob") == [NULL, *backend_scores(scorer, [1, 2, 3])]
    assert [call.prompt_ids for call in served.backend.calls] == [ids] * 3


@pytest.mark.parametrize("scorer", ["vllm", "sglang"])
def test_ids_are_scored_as_they_came(fleet, scorer):
    served = fleet[f"{scorer}-bos"]
    ids = [TOKEN_IDS[letter.encode()] for letter in "Hello"]
    assert column(score(served, ids, max_tokens=0).choice, "token") == list("Hello")
    assert served.backend.call.prompt_ids == ids


def test_text_gets_the_space_that_its_tokenizer_puts_before_it(fleet, scorer):
    served = fleet[f"{scorer}-spaced"]
    ids = [TOKEN_IDS[piece] for piece in (BOS.encode(), b" cat", b" la")]
    assert served.backend.model.encode("cat la") == ids
    choice = score(served, "cat la").choice
    assert served.backend.call.prompt_ids == ids
    assert (column(choice, "token"), column(choice, "offset")) == (
        [" cat", " la", "Hello"],
        [0, 3, 6],
    )
    body = {"model": served.name, "prompt": "cat la"}
    assert served.gateway.http.post("/tokenize", json=body).json()["tokens"] == ids


@pytest.mark.parametrize("scorer", ["vllm", "sglang"])
def test_every_scored_token_has_its_alternatives(fleet, scorer):
    first, *others = score(fleet[scorer], "€ cat", logprobs=2).choice.logprobs
    assert alternatives(first) == {}
    assert [alternatives(entry) for entry in others] == [
        {"€": -1, "A": -2},
        {" cat": -2, "A": -3},
        {"Hello": -0.5, "A": -1.5},
    ]


def test_an_unlikely_token_does_not_look_greedy(fleet):
    served = fleet["scripted"]
    served.backend.scores = [
        Token(" world", -7, top=(Token(" la", -0.25),)),
        Token(" cat", float("-inf"), top=(Token("a", -1),)),
    ]
    _, world, cat, _ = score(served, logprobs=1).choice.logprobs
    assert alternatives(world) == {" la": -0.25, " world": -7}
    assert alternatives(cat) == {"a": -1, " cat": -9999}


def test_a_cache_hit_has_the_same_scores(fleet, scorer):
    served = fleet[f"{scorer}-cached"]
    asked = {"prompt": ["€ cat", PROMPT], "logprobs": 0 if scorer == "tgi" else 2}
    miss, *hits = (score(served, stream=stream, **asked) for stream in (False, False, True))
    assert [answer.cache for answer in (miss, *hits)] == ["miss", "hit", "hit"]
    assert all((hit.choices, hit.usage) == (miss.choices, miss.usage) for hit in hits)
    assert len(served.backend.calls) == 2


def test_nan_from_vllm_is_a_422(fleet, stream):
    served = fleet["scripted"]
    served.backend.scores = [Token(" world"), Token(" cat", NAN)]
    assert score(served, stream=stream).failure == (422, "nan_output")


def test_nan_in_a_prefill_is_never_cached_and_fails_only_a_request_that_scores(fleet):
    served = fleet["tgi-cached"]
    prefill = [{"id": TOKEN_IDS[one.encode()], "text": one, "logprob": None} for one in "ab"]
    token = {"id": TOKEN_IDS[b"c"], "text": "c", "logprob": -1, "special": False}
    details = {"finish_reason": "length", "prefill": prefill, "tokens": [token]}
    served.backend.play(Raw(200, json.dumps({"generated_text": "c", "details": details})))
    assert score(served, "ab").failure == (422, "nan_output")
    assert generate(served, "ab").json()["code"] == "nan_output"
    reply = generate(served, "ab", max_new_tokens=5)
    assert reply.json()["details"]["prefill"] == []
    assert reply.headers["x-gateway-ignored"] == "decoder_input_details"
    served.backend.reset()
    assert score(served, "ab").cache == "miss"


@pytest.mark.parametrize(
    ("name", "advice"),
    [("llamacpp", "vLLM"), ("ollama", "vLLM"), ("tgi-3", "--enable-prefill-logprobs")],
)
def test_a_backend_that_cannot_score_says_what_to_change(fleet, stream, name, advice):
    served = fleet[name]
    assert refused(score(served, stream=stream), advice)
    reply = generate(served)
    assert reply.status_code == 400 and advice in reply.json()["error"]
    assert served.complete(PROMPT, echo=True, stream=stream).text == f"{PROMPT}Hello world"


@pytest.mark.parametrize("name", ["tgi", "no-alternatives"])
def test_missing_alternatives_are_a_400(fleet, name):
    assert refused(score(fleet[name], logprobs=1), "logprobs: 0")


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("tgi", [TOKEN_IDS[letter.encode()] for letter in "Hello"]),
        ("tgi", [TOKEN_IDS[b"a"], TOKEN_IDS[b"\xac"]]),
        ("tgi-bos", [TOKEN_IDS[b"Hello"]]),
        ("tgi-appends", "Hello"),
    ],
    ids=["other merges", "half a character", "no BOS", "an appended token"],
)
def test_other_tokens_than_the_callers_are_a_400(fleet, stream, name, prompt):
    assert refused(score(fleet[name], prompt, stream=stream), "other tokens")


def test_a_bos_that_the_gateway_cannot_recognise_shifts_nothing(fleet):
    served = fleet["tgi-unknown"]
    assert refused(score(served), "--tokenizer")
    bare = {"model": served.name, "prompt": PROMPT, "add_special_tokens": False}
    assert "--tokenizer" in served.post("/tokenize", bare).error["message"]
    assert served.gateway.http.get("/models/tgi-unknown/tokenizer_info").status_code == 404
    assert [token["text"] for token in generate(served).json()["details"]["prefill"]] == [
        BOS,
        *PIECES,
    ]


def test_tgis_prefill_has_all_that_the_model_saw(fleet, scorer):
    served = fleet[f"{scorer}-bos"]
    served.backend.play()
    details = generate(served).json()["details"]
    ids = served.backend.model.encode(PROMPT)
    rows = zip(ids, [BOS, *PIECES], [None, *backend_scores(scorer, [1, 2, 3])], strict=True)
    assert [(one["id"], one["text"], one["logprob"]) for one in details["prefill"]] == list(rows)
    assert [token["id"] for token in details["tokens"]] == [SPECIAL_TOKENS.index(END_OF_TURN)]


def test_an_adapter_is_passed_on_and_has_its_own_cache_entries(fleet, scorer):
    served = fleet[f"{scorer}-cached"]
    assert score(served, "adapted").cache == "miss"
    assert score(served, "adapted", adapter_id="sql").cache == "miss"
    assert generate(served, adapter_id="sql").is_success
    assert served.chat(adapter_id="sql").status == 200
    field = {"vllm": "model", "sglang": "lora_path", "tgi": "adapter_id"}[scorer]
    sent = [call.body.get("parameters", call.body).get(field) for call in served.backend.calls]
    assert [one == "sql" for one in sent] == [False, True, True, True]


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp", "ollama"])
def test_an_adapter_that_is_not_there_is_a_400(fleet, name):
    answer = fleet[name].complete(adapter_id="poetry")
    assert (answer.status, answer.error["param"]) == (400, "adapter_id")
