"""Writes a Llama model as a GGUF file."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf

from gateway.local.description import Unconvertible, read, require_plain
from gateway.local.tensors import Tensor, as_it_is, stored_tensors, unknown_tensor, write_file

_PLAIN_LLAMA: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "quantization_config": None,
}
# llama.cpp knows pre-tokenizers by name only. This is the one that it calls "smollm".
_SMOLLM_SPLIT: list[dict[str, Any]] = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
]
_TENSORS_PER_LAYER = 9
# The embeddings and the last norm. The output matrix is not counted, since a model may lack one
# and use its embeddings instead.
_OUTER_TENSORS = 2


def check_llama(folder: Path) -> None:
    _check_config(read(folder, "config.json"))
    _check_tokenizer(read(folder, "tokenizer.json"))


def write_llama(folder: Path, target: Path) -> None:
    config = read(folder, "config.json")
    tensors = _tensors(folder, config)
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _add_shape(writer, config)
        _add_vocabulary(writer, folder, config["vocab_size"])
        write_file(writer, tensors)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    # transformers 5 moved both fields under rope_parameters.
    rope: dict[str, Any] = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), **rope}


def _check_config(config: dict[str, Any]) -> None:
    require_plain("config.json", config, _PLAIN_LLAMA)
    rope = _rope(config)
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise Unconvertible("it uses RoPE scaling")


def _check_tokenizer(tokenizer: dict[str, Any]) -> None:
    model = tokenizer.get("model") or {}
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if not (
        model.get("type") == "BPE"
        and not model.get("ignore_merges")
        and not tokenizer.get("normalizer")
        and len(steps) == len(_SMOLLM_SPLIT)
        and all(
            known.items() <= step.items() for known, step in zip(_SMOLLM_SPLIT, steps, strict=True)
        )
    ):
        raise Unconvertible("its tokenizer is not of SmolLM's kind")


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    heads = config["num_attention_heads"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(float(_rope(config)["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = read(folder, "tokenizer.json")
    known = {
        index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    # The embedding matrix may have more rows than the tokenizer has tokens.
    tokens = [known.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _tensors(folder: Path, config: dict[str, Any]) -> dict[str, Tensor]:
    layers = config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    tensors = {}
    for name, stored in stored_tensors(folder):
        if name.endswith(".rotary_emb.inv_freq"):  # llama.cpp computes these itself
            continue
        if not (renamed := names.get_name(name, try_suffixes=(".weight",))):
            raise unknown_tensor(name, stored)
        tensor = as_it_is(name, stored)
        rotates = renamed.endswith((".attn_q.weight", ".attn_k.weight"))
        tensors[renamed] = _interleaved(tensor, _head_size(config)) if rotates else tensor
    if len(tensors.keys() - {"output.weight"}) != _TENSORS_PER_LAYER * layers + _OUTER_TENSORS:
        raise Unconvertible("its model*.safetensors files are missing or incomplete")
    return tensors


def _interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates the two halves of a head; llama.cpp rotates neighbouring rows."""
    shape, halves = tensor.shape, (-1, 2, head_size // 2, tensor.shape[1])
    return Tensor(shape, lambda: tensor.load().reshape(halves).swapaxes(1, 2).reshape(shape))
