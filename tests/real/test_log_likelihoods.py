"""lm-eval's log-likelihoods through the gateway, against those of its own `hf` model.

Neither llama.cpp nor Ollama scores prompts, so a scripted vLLM serves what transformers computes.
It needs torch, so it runs only when TORCH_PYTHON is set: see docs/evaluation.md.
"""

import json
import os
import subprocess

import pytest
from tokenizers import Tokenizer

from tests.support.backends.script import Token
from tests.support.backends.vllm import Vllm
from tests.support.gateway import environment
from tests.support.served import OFFLINE, serve

PYTHON = os.environ.get("TORCH_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="TORCH_PYTHON is not set"),
    pytest.mark.timeout(1200),
]

TOLERANCE = 1e-3  # float32 sums differ with the shape of the batch
WINDOW = 24  # tokens, so that a document takes several
QUESTIONS = {
    "The capital of France is": [" Paris", " Rome", " a city on the Seine"],
    "1, 2, 3, 4,": [" 5, 6,", " 5, 9,", " five"],
    "Q: What is 4*2?\nA:": [" 8", " six", " 8<|im_end|>"],
    "Grüße aus Köln, 東京 und": [" München", " 大阪", " 🙂!"],
    "": ["Once upon a time"],
}
DOCUMENTS = [
    "The tide came in at noon.",
    "A lighthouse keeper wrote down the weather every hour. On calm days the entries were short, "
    "and in a storm they filled the page. Years later the notebooks helped to date a wreck that "
    "lay two miles off the coast.",
    "Ein Kaffee kostet 3 € ☕, in 東京 mehr.",
]

# Reads a line of ids. Writes each position's token and the likeliest one, up to the next token.
SCORER = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
for line in sys.stdin:
    ids = json.loads(line)
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    best = rows.argmax(-1).tolist()
    pairs = zip(rows, zip([*ids[1:], best[-1]], best))
    scores = [[[tokenizer.decode(id), row[id].item(), id] for id in pair] for row, pair in pairs]
    print(json.dumps(scores), flush=True)
"""

HARNESS = """
import json, sys
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
folder, url, window, pairs, documents = json.load(sys.stdin)

def run(name, **arguments):
    def asked(every):
        return [Instance("loglikelihood", {}, tuple(one), 0) for one in every]
    model = get_model(name)(**arguments)
    return model.loglikelihood(asked(pairs)), model.loglikelihood_rolling(asked(zip(documents)))

# The API model keeps two tokens of max_length back.
api = dict(base_url=url, model="smol", max_length=window + 2, max_retries=1)
print(json.dumps({
    "hf": run("hf", pretrained=folder, device="cpu", dtype="float32", max_length=window),
    "ids": run("local-completions", batch_size=4, **api),
    "text": run("local-completions", tokenized_requests=False, **api),
}))
"""


class RealTokenizer:
    def __init__(self, folder):
        self.folder = folder
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
        self.size = self._tokenizer.get_vocab_size()

    def encode(self, text, add_special=True):
        return list(self._tokenizer.encode(text, add_special_tokens=add_special).ids)

    def decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class TransformersVllm(Vllm):
    def __init__(self, scorer, model):
        super().__init__(model=model)
        self.vocabulary_size = model.size
        self._scorer = scorer

    def score(self, ids):
        return self._tokens(ids)[:-1]

    def next_token(self, call):
        return self._tokens(call.prompt_ids)[-1:]

    def _tokens(self, ids):
        print(json.dumps(ids), file=self._scorer.stdin, flush=True)
        return [
            Token(text, logprob, forced_id=id, top=(Token(*best[:2], forced_id=best[2]),))
            for (text, logprob, id), best in json.loads(self._scorer.stdout.readline())
        ]


@pytest.fixture(scope="module")
def results(tokenizer_path):
    folder = str(tokenizer_path)
    options = {"text": True, "env": environment(OFFLINE), "stdout": subprocess.PIPE}
    pairs = [(context, one) for context, choices in QUESTIONS.items() for one in choices]
    with subprocess.Popen([PYTHON, "-c", SCORER, folder], stdin=subprocess.PIPE, **options) as one:
        backend = TransformersVllm(one, RealTokenizer(folder))
        backend.score([0, 0])  # waits until the model is loaded
        with serve(backend) as served:
            backend.play_by(backend.next_token)
            url = f"{served.gateway.url}/v1/completions"
            task = json.dumps([folder, url, WINDOW, pairs, DOCUMENTS])
            done = subprocess.run([PYTHON, "-c", HARNESS], input=task, check=True, **options)
    return json.loads(done.stdout.splitlines()[-1])


def largest_difference(what, ours, theirs):
    largest = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"\n{what}: {len(ours)} scores, largest difference {largest:.1e}")
    return largest


@pytest.mark.parametrize("prompts", ["ids", "text"])
def test_multiple_choice(results, prompts):
    ours, ours_greedy = zip(*results[prompts][0], strict=True)
    theirs, theirs_greedy = zip(*results["hf"][0], strict=True)
    assert largest_difference(f"Continuations as {prompts}", ours, theirs) < TOLERANCE
    assert ours_greedy == theirs_greedy
    assert set(theirs_greedy) == {True, False}


@pytest.mark.parametrize("prompts", ["ids", "text"])
def test_rolling_perplexity(results, prompts):
    ours, theirs = results[prompts][1], results["hf"][1]
    assert largest_difference(f"Documents as {prompts}", ours, theirs) < TOLERANCE
