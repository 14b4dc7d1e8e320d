"""What is read from the JSON files of an embedding model or a reranker, and what is refused."""

import json

import pytest

from gateway.local.description import Unconvertible
from gateway.local.encoder import Encoder, describe_encoder

CONFIG = {"model_type": "bert", "max_position_embeddings": 512, "vocab_size": 100}
RERANKER = CONFIG | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "x"}}
POOLING, USAGE = "1_Pooling/config.json", "config_sentence_transformers.json"
PROMPTED = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}


def modules(*last):
    kinds = ["Transformer", "Pooling", *last]
    return [{"path": f"{at}_{kind}", "type": f"models.{kind}"} for at, kind in enumerate(kinds)]


def described(folder, changes):
    files = {
        "config.json": CONFIG,
        "tokenizer.json": {},
        "modules.json": modules(),
        POOLING: {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in (files | changes).items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return describe_encoder(folder)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Encoder(512, "mean")),
        ({"config.json": {"model_type": "llama"}}, None),
        ({"config.json": CONFIG | {"model_type": "xlm-roberta"}}, Encoder(510, "mean")),
        ({"modules.json": modules("Normalize")}, Encoder(512, "mean", normalises=True)),
        ({POOLING: {"pooling_mode_cls_token": True}}, Encoder(512, "cls")),
        ({POOLING: {"pooling_mode": "cls"}}, Encoder(512, "cls")),
        ({"tokenizer_config.json": {"model_max_length": 300}}, Encoder(300, "mean")),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, Encoder(512, "mean")),
        (
            {"sentence_bert_config.json": {"max_seq_length": 128, "do_lower_case": True}},
            Encoder(128, "mean", lowercases=True),
        ),
        ({USAGE: PROMPTED}, Encoder(512, "mean", prompt="Find: ")),
        (
            {"config.json": RERANKER},
            Encoder(512, "cls", reranks=True, sigmoid=True, second_type=100),
        ),
        (
            {
                "config.json": RERANKER | {"type_vocab_size": 1},
                USAGE: {"activation_fn": "Identity"},
            },
            Encoder(512, "cls", reranks=True),
        ),
    ],
)
def test_the_files_decide(tmp_path, changes, expected):
    assert described(tmp_path, changes) == expected


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"config.json": CONFIG | {"hidden_act": "relu"}}, "sets hidden_act"),
        ({"config.json": CONFIG | {"position_embedding_type": "alibi"}}, "position_embedding_type"),
        ({"config.json": RERANKER | {"id2label": {"0": "a", "1": "b"}}}, "with 2 labels"),
        ({"config.json": RERANKER, USAGE: {"activation_fn": "torch.nn.Tanh"}}, "through Tanh"),
        ({"config.json": []}, "damaged"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"modules.json": None}, "no modules.json"),
        ({"modules.json": modules("Dense")}, "Pooling, Dense"),
        ({POOLING: {"pooling_mode_max_tokens": True}}, "pooling is 'max_tokens'"),
        ({POOLING: {"pooling_mode": ["cls", "mean"]}}, "pooling is 'cls and mean'"),
        ({POOLING: {"pooling_mode": "mean", "include_prompt": False}, USAGE: PROMPTED}, "prompt"),
        ({USAGE: {"truncate_dim": 64}}, "sets truncate_dim"),
    ],
)
def test_what_has_no_translation_is_refused(tmp_path, changes, reason):
    with pytest.raises(Unconvertible, match=reason):
        described(tmp_path, changes)
