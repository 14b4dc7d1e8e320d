"""Turns a safetensors model into an F16 GGUF file, without torch.

llama.cpp runs a wrongly converted model without complaint, so whatever this file does not
translate is refused.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

# If config.json has one of these fields, it must have this value.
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
_FLOATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_TENSORS_PER_LAYER = 9
# The embeddings and the last norm. The output matrix is not counted, since a model may lack one
# and use its embeddings instead.
_OUTER_TENSORS = 2


class Unconvertible(Exception):
    """The message names the part of the model that has no translation."""


def check(folder: Path) -> None:
    """Needs only the JSON files, so that a model is refused before its weights are fetched."""
    with _damage_refused():
        _check_config(_read(folder / "config.json"))
        _check_tokenizer(_read(folder / "tokenizer.json"))


def convert(folder: Path, target: Path) -> None:
    check(folder)
    with _damage_refused():
        _write(folder, target)


@contextmanager
def _damage_refused() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unconvertible(f"its files are damaged or incomplete ({error!r:.200})") from None


def _write(folder: Path, target: Path) -> None:
    config = _read(folder / "config.json")
    tensors = _tensors(folder, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(target, "llama")
    try:
        _add_shape(writer, config)
        _add_vocabulary(writer, folder, config["vocab_size"])
        for name, tensor in tensors.items():
            dtype = _stored_as(tensor)
            size = int(np.prod(tensor.shape)) * dtype.itemsize
            writer.add_tensor_info(name, tensor.shape, dtype, size)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # One tensor at a time, so that memory does not grow with the model.
        for name, tensor in tensors.items():
            writer.write_tensor_data(_weights(name, tensor, _head_size(config)))
    finally:
        writer.close()


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise Unconvertible(f"it has no {file.name}")
    return dict(json.loads(file.read_bytes()))


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    # transformers 5 moved both fields under rope_parameters.
    rope: dict[str, Any] = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), **rope}


def _check_config(config: dict[str, Any]) -> None:
    if config.get("model_type") != "llama":
        raise Unconvertible(f"its architecture is {config.get('model_type')!r}, not 'llama'")
    for field, plain in _PLAIN_LLAMA.items():
        if config.get(field, plain) != plain:
            raise Unconvertible(f"its config.json sets {field}")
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
    tokenizer = _read(folder / "tokenizer.json")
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


def _tensors(folder: Path, layers: int) -> dict[str, LocalTensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    tensors = {}
    for file in sorted(folder.glob("model*.safetensors")):
        for name, tensor in SafetensorsLocal(file).tensors.items():
            if name.endswith(".rotary_emb.inv_freq"):  # llama.cpp computes these itself
                continue
            renamed = names.get_name(name, try_suffixes=(".weight",))
            if renamed is None or tensor.dtype not in _FLOATS:
                raise Unconvertible(f"it has the {tensor.dtype} tensor {name!r}")
            tensors[renamed] = tensor
    if len(tensors.keys() - {"output.weight"}) != _TENSORS_PER_LAYER * layers + _OUTER_TENSORS:
        raise Unconvertible("its model*.safetensors files are missing or incomplete")
    return tensors


def _stored_as(tensor: LocalTensor) -> np.dtype[Any]:
    # llama.cpp wants the norms, which are the only vectors, in F32.
    return np.dtype(np.float32 if len(tensor.shape) == 1 else np.float16)


def _weights(name: str, tensor: LocalTensor, head_size: int) -> NDArray[Any]:
    weights: NDArray[Any] = tensor.mmap_bytes().view(_FLOATS[tensor.dtype]).reshape(tensor.shape)
    if tensor.dtype == "BF16":  # the upper half of an F32; numpy has no such type
        weights = (weights.astype(np.uint32) << 16).view(np.float32)
    if name.endswith((".attn_q.weight", ".attn_k.weight")):
        # transformers rotates the two halves of a head; llama.cpp rotates neighbouring rows.
        halves = weights.reshape(-1, 2, head_size // 2, tensor.shape[1])
        weights = halves.swapaxes(1, 2).reshape(tensor.shape)
    return np.ascontiguousarray(weights, dtype=_stored_as(tensor))
