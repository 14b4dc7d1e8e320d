"""What a BERT-style model's files say of its use, read as sentence-transformers reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.local.description import (
    Unconvertible,
    damage_refused,
    read,
    read_if_there,
    require_plain,
)

ARCHITECTURES = ("bert", "roberta", "xlm-roberta")
FILES = (
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "*_Pooling/config.json",
)
HEAD_FILE = "head.npz"  # beside a reranker's GGUF file, with its last two layers

_PLAIN: dict[str, Any] = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "quantization_config": None,
    "auto_map": None,  # the model is its repository's own code
}
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


@dataclass(frozen=True, slots=True)
class Encoder:
    length: int  # in tokens, with those that the tokenizer adds
    pooling: str  # "mean" or "cls"
    normalises: bool = False
    lowercases: bool = False
    prompt: str = ""  # goes before every text
    reranks: bool = False
    sigmoid: bool = False  # of a reranker's score
    second_type: int = 0  # what to add to a token's id in the second text of a pair


def describe_encoder(folder: Path) -> Encoder | None:
    """None if the model is of another architecture."""
    with damage_refused():
        config = read(folder, "config.json")
        if config.get("model_type") not in ARCHITECTURES:
            return None
        require_plain("config.json", config, _PLAIN)
        read(folder, "tokenizer.json")
        if any(name.endswith("SequenceClassification") for name in config.get("architectures", ())):
            return _reranker(folder, config)
        return _embedder(folder, config)


def first_position(config: dict[str, Any]) -> int:
    """RoBERTa counts positions from just after its padding token's id."""
    return 0 if config["model_type"] == "bert" else int(config.get("pad_token_id", 1)) + 1


def _length(folder: Path, config: dict[str, Any], stated: int | None = None) -> int:
    positions = config["max_position_embeddings"] - first_position(config)
    stated = stated or read_if_there(folder, "tokenizer_config.json").get("model_max_length")
    return int(min(positions, stated or positions))


def _reranker(folder: Path, config: dict[str, Any]) -> Encoder:
    if (labels := len(config.get("id2label", "01"))) != 1:
        raise Unconvertible(f"it is a classifier with {labels} labels, and a reranker has one")
    activation = (
        config.get("sentence_transformers", {}).get("activation_fn")
        or read_if_there(folder, "config_sentence_transformers.json").get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise Unconvertible(f"its scores pass through {activation}")
    has_types = config["model_type"] == "bert" and config.get("type_vocab_size", 2) > 1
    return Encoder(
        _length(folder, config),
        "cls",
        reranks=True,
        sigmoid=activation == "Sigmoid",
        second_type=config["vocab_size"] if has_types else 0,
    )


def _embedder(folder: Path, config: dict[str, Any]) -> Encoder:
    if not (folder / "modules.json").is_file():
        raise Unconvertible("it has no modules.json to say how its tokens make one vector")
    modules = read(folder, "modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise Unconvertible(f"its modules are {', '.join(kinds)}")
    pooling = read(folder, f"{modules[1]['path']}/config.json")
    inputs = read_if_there(folder, "sentence_bert_config.json")
    usage = read_if_there(folder, "config_sentence_transformers.json")
    require_plain("config_sentence_transformers.json", usage, {"truncate_dim": None})
    prompt = usage["prompts"][name] if (name := usage.get("default_prompt_name")) else ""
    if prompt:
        require_plain("pooling", pooling, {"include_prompt": True})
    return Encoder(
        _length(folder, config, inputs.get("max_seq_length")),
        _pooling(pooling),
        normalises="Normalize" in kinds,
        lowercases=bool(inputs.get("do_lower_case")),
        prompt=prompt,
    )


def _pooling(fields: dict[str, Any]) -> str:
    """Older files have a switch for each mode, and newer ones name it."""
    switch = "pooling_mode_"
    modes = fields.get("pooling_mode") or [
        name.removeprefix(switch) for name, on in fields.items() if name.startswith(switch) and on
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise Unconvertible(f"its pooling is {mode!r}")
    return _POOLINGS[mode]
