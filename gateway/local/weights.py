"""From what the user typed after `--local` to a GGUF file on this machine."""

import fcntl
import os
import re
import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import cached_assets_path

from gateway.core.errors import SetupError
from gateway.local import choice
from gateway.local.description import Unconvertible
from gateway.local.encoder import FILES, Encoder, describe_encoder
from gateway.local.stores import FileSource, Folder, Repository

# Raise this when the converter's output changes, so that models are converted again.
_CONVERTER_VERSION = 1
_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *FILES,
)
_HUB_URL = re.compile(
    r"(?:https://)?(?:huggingface|hf)\.co/([^/]+/[^/?]+)"
    r"(?:/tree/main|/(?:blob|resolve)/main/([^?]+))?/?(?:\?.*)?"
)
_SAFETENSORS = ("model*.safetensors",)
_NAME_A_GGUF = "Name a GGUF file or a repository of GGUF files instead."


@dataclass(frozen=True, slots=True)
class LocalWeights:
    name: str
    gguf: Path
    tokenizer: Path | None
    encoder: Encoder | None = None  # only of a model that was converted here


def find_model(source: str) -> LocalWeights:
    """Downloads and converts what is not on this machine yet."""
    try:
        return _find(source)
    except OSError as error:
        raise SetupError(
            f"Could not prepare {source!r}: {error}. Check the path, its permissions and the "
            "free disk space."
        ) from None


def _find(source: str) -> LocalWeights:
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return LocalWeights(choice.stem(path.name), _checked(path.absolute()), None)
    if source and path.is_dir():
        return _from_store(Folder(path), None)
    repository, wanted = _hub_name(source)
    return _from_store(Repository(repository), wanted)


def _hub_name(source: str) -> tuple[str, str | None]:
    """Splits `owner/name`, `owner/name:QUANTISATION` and `owner/name/file.gguf`, or their URL."""
    if pasted := _HUB_URL.fullmatch(source):
        source = "/".join(filter(None, pasted.groups()))
    steps = source.split("/", 2)
    names_file = choice.is_gguf(source)
    if source.startswith(("/", ".", "~")) or (
        names_file and (len(steps) < 3 or Path(steps[0], steps[1]).is_dir())
    ):
        raise SetupError(
            f"{source!r} does not exist. Name a GGUF file, a folder or a Hub repository."
        )
    if names_file:
        return f"{steps[0]}/{steps[1]}", steps[2]
    repository, _, quantisation = source.partition(":")
    return repository, quantisation or None


def _from_store(store: FileSource, wanted: str | None) -> LocalWeights:
    descriptions = _matching(store, _DESCRIPTIONS)
    has_tokenizer = {"tokenizer.json", "tokenizer_config.json"} <= set(descriptions)
    if wanted or any(map(choice.is_gguf, store.files)):
        first = choice.choose(store.name, store.files, wanted)
        folder = store.fetch(choice.parts(first) + (descriptions if has_tokenizer else []))
        name = store.name if isinstance(store, Repository) else choice.stem(first)
        return LocalWeights(name, _checked(folder / first), folder if has_tokenizer else None)
    if "config.json" not in descriptions:
        raise SetupError(f"{store.name!r} holds no model that llama.cpp can run. {_NAME_A_GGUF}")
    folder = store.fetch(descriptions)
    try:
        encoder, gguf = describe_encoder(folder), _converted(store, folder)
    except Unconvertible as reason:
        raise SetupError(f"{store.name!r} cannot be converted: {reason}. {_NAME_A_GGUF}") from None
    return LocalWeights(store.name, gguf, folder if has_tokenizer or encoder else None, encoder)


def _matching(store: FileSource, patterns: tuple[str, ...]) -> list[str]:
    return [file for file in store.files if any(fnmatchcase(file, one) for one in patterns)]


def _checked(file: Path) -> Path:
    """The model's first file, once all of its parts are known to be GGUF."""
    parts = [file.with_name(name) for name in choice.parts(file.name)]
    for part in parts:
        if not part.is_file():
            raise SetupError(f"{str(part)!r} is missing. Put all of the model's parts together.")
        with part.open("rb") as opened:
            if opened.read(4) != b"GGUF":
                raise SetupError(
                    f"{str(part)!r} is not a GGUF file. Download it again, or name the folder "
                    "if the model is in safetensors."
                )
    return parts[0]


def _converted(store: FileSource, folder: Path) -> Path:
    kept = cached_assets_path(
        "generate-gateway", store.name, f"{store.revision}-{_CONVERTER_VERSION}"
    )
    target = kept / f"{store.name.rpartition('/')[2]}.gguf"
    if target.is_file():
        return target
    with (kept / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.is_file():  # another start may have made it while this one waited
            _convert(store, folder, target)
    return target


def _convert(store: FileSource, folder: Path, target: Path) -> None:
    from gateway.local import convert  # it imports numpy, which only a conversion needs

    unfinished = target.with_suffix(".part")
    try:
        convert.check(folder)
        folder = store.fetch(_matching(store, _DESCRIPTIONS + _SAFETENSORS))
        print(f"Converting {store.name} to GGUF, once, into {target.parent}", file=sys.stderr)
        convert.convert(folder, unfinished)
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
