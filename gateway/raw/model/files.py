"""A model's tokenizer files, from a folder or the Hugging Face Hub."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.raw.model.hub import HubAway, HubUnreachable, cached, download, locate
from gateway.raw.model.vocabulary import Vocabulary, load_vocabulary

__all__ = ["HubUnreachable", "ModelFiles", "load_files", "read_files", "read_text"]


@dataclass(frozen=True)
class ModelFiles:
    vocabulary: Vocabulary | None = None
    templates: dict[str, str] = field(default_factory=dict)
    named_tokens: dict[str, str] = field(default_factory=dict)  # bos_token and the like
    specials: dict[int, str] = field(default_factory=dict)
    end_ids: tuple[int, ...] = ()
    adds_bos: bool = False
    text_only: bool = False  # its configuration was read, and shows no image input
    encoder_decoder: bool = False


def load_files(source: str, revision: str | None = None) -> ModelFiles:
    """Blocks on disk and network. A server uses `Loading`, which has a deadline."""
    place = locate(source, revision)
    if isinstance(place, Path):
        return read_files(place)
    try:
        return read_files(download(place))
    except HubAway:
        if folder := cached(place):
            return read_files(folder)
        raise


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def _read_json(path: Path) -> Json:
    if not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path} is not a JSON object: {error}") from None


def read_files(folder: Path) -> ModelFiles:
    config = _read_json(folder / "special_tokens_map.json") | {
        name: value for name, value in _read_json(folder / "tokenizer_config.json").items() if value
    }
    model = _read_json(folder / "config.json")
    templates = _templates(folder, config)
    vocabulary = None
    if (folder / "tokenizer.json").exists():
        vocabulary = load_vocabulary(folder / "tokenizer.json")
    elif not (config or templates):
        raise SetupError(f"{folder} has no tokenizer.json, tokenizer_config.json or chat template")
    added = config.get("added_tokens_decoder", {})
    specials = {int(id): token["content"] for id, token in added.items() if token.get("special")}
    ends = _read_json(folder / "generation_config.json").get("eos_token_id")
    end_ids = (ends,) if isinstance(ends, int) else tuple(ends or ())
    specials |= vocabulary.specials if vocabulary else {}
    if end_ids and end_ids[0] in specials:  # old models do not name their eos_token
        config.setdefault("eos_token", specials[end_ids[0]])
    return ModelFiles(
        vocabulary=vocabulary,
        templates=templates,
        named_tokens=_named_tokens(config),
        specials=specials,
        end_ids=end_ids,
        adds_bos=bool(config.get("add_bos_token")),
        text_only=bool(model) and not any("vision" in name or "image" in name for name in model),
        encoder_decoder=bool(model.get("is_encoder_decoder")),
    )


def _templates(folder: Path, config: Json) -> dict[str, str]:
    """Template files win over the configuration, as they do in transformers."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    inline = config.get("chat_template")
    inline = inline or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(inline, list):
        return {one["name"]: one["template"] for one in inline}
    return {"default": inline} if isinstance(inline, str) else dict(inline or {})


def _named_tokens(config: Json) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries: dict[str, Any] = config | (extra if isinstance(extra, dict) else {})
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in entries.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if isinstance(text, str) and text}
