"""Texts on which tokenizers disagree, and what sentence-transformers makes of them.

To record its answers again: TORCH_PYTHON=... python -m tests.real.encoders
"""

import json
import os
import subprocess
from pathlib import Path

from tests.support.weights import EMBEDDER, RERANKER, real_weights

TORCH_PYTHON = os.environ.get("TORCH_PYTHON")
RECORDED = Path(__file__).parents[1] / "data" / "sentence-transformers.json"

TEXTS = {
    "plain": "The tide came in at noon, and the boats rose with it.",
    "accents": "Crème brûlée à São Paulo: İstanbul, Ærø, Đà Nẵng, Straße, re\u0301sume\u0301",
    "Chinese and Japanese": "東京は日本の首都です。がぎぐ、パン屋。今天天气很好！",
    "Korean": "서울은 대한민국의 수도입니다",
    "Hindi and Thai": "भारत की राजधानी दिल्ली है। กรุงเทพเป็นเมืองหลวง",
    "Greek, Russian and Arabic": "ΟΔΥΣΣΕΥΣ, ёжик в тумане, مَرْحَبًا بالعالم",
    "emoji": "Great job 👍🏽 ❤️ family 👨‍👩‍👧 done✅ 🇩🇪",
    "punctuation": "“Wait…” — it's $3.50 (±5%); a→b, x²≤½, f(x)=>{y|z} ##ing ▁the",
    "white space and controls": " \ttabs\nand\u00a0no\u200bbreak\u2028so\u00adft\x00nul\x1f\ufffd ",
    "special tokens": "Fill the [MASK] in [SEP] and [cls] or <s>",
    "a long word": "hash " + "0123456789abcdef" * 8,
    "only a space": " ",
    "all 256 tokens": " ".join(f"day {number} was calm ." for number in range(50))
    + " the end of it",
}
SEARCHES = {
    "How many people live in Berlin?": [
        "Berlin is well known for its museums.",
        "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "New York City is home to more than eight million people.",
        "Many people visit Berlin each summer.",
        "The urban area of Berlin comprised about 4.1 million people in 2014.",
        "How many people live in Berlin?",
        "In Berlin leben rund 3,7 Millionen Menschen.",
    ],
    "capital of Korea 서울": [
        "Seoul (서울) is the capital of South Korea.",
        "Pyongyang is North Korea's capital and largest city.",
        "Capital gains are taxed in Korea [SEP] at 22% 💸",
        "東京は日本の首都です。",
        "Busan is a port. " * 80 + "Seoul is the capital.",
    ],
}

_SCRIPT = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer
folder, texts, searches = json.load(sys.stdin)
if texts:
    result = SentenceTransformer(folder).encode(texts, batch_size=1).tolist()
else:
    model = CrossEncoder(folder)
    pairs = [[(query, one) for one in documents] for query, documents in searches.items()]
    result = [model.predict(some).tolist() for some in pairs]
print(json.dumps(result))
"""


def with_torch(script, *arguments, data=None):
    """The JSON on the script's last line."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [TORCH_PYTHON, "-I", "-c", script, *map(str, arguments)],
        input=json.dumps(data),
        capture_output=True,
        text=True,
        env=offline,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def own_vectors(folder, texts):
    return with_torch(_SCRIPT, data=[str(folder), texts, None])


def own_scores(folder):
    return with_torch(_SCRIPT, data=[str(folder), None, SEARCHES])


def record():
    vectors = own_vectors(real_weights(EMBEDDER).tokenizer, list(TEXTS.values()))
    rounded = [[round(value, 4) for value in vector] for vector in vectors]
    scores = [
        [round(one, 4) for one in row] for row in own_scores(real_weights(RERANKER).tokenizer)
    ]
    rows = [*zip(TEXTS, rounded, strict=True), *zip(SEARCHES, scores, strict=True)]
    lines = [f"{json.dumps(name)}:{json.dumps(row, separators=(',', ':'))}" for name, row in rows]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
