"""Turns a safetensors model into an F16 GGUF file, without torch.

llama.cpp runs a wrongly converted model without complaint, so whatever is not translated is
refused.
"""

from pathlib import Path

from gateway.local.bert import write_encoder
from gateway.local.description import Unconvertible, damage_refused, read
from gateway.local.encoder import ARCHITECTURES, describe_encoder
from gateway.local.llama import check_llama, write_llama


def check(folder: Path) -> None:
    """Needs only the JSON files, so that a model is refused before its weights are fetched."""
    with damage_refused():
        if (kind := read(folder, "config.json").get("model_type")) == "llama":
            check_llama(folder)
        elif not describe_encoder(folder):
            known = ", ".join(("llama", *ARCHITECTURES))
            raise Unconvertible(f"its architecture is {kind!r}, not one of {known}")


def convert(folder: Path, target: Path) -> None:
    check(folder)
    with damage_refused():
        if encoder := describe_encoder(folder):
            write_encoder(folder, encoder, target)
        else:
            write_llama(folder, target)
