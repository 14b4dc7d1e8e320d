"""A model's tokenizer files, from a folder or the Hugging Face Hub."""

import errno
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.raw.model.vocabulary import Vocabulary

_WANTED = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
_HUB_CACHE_PATH = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")


class HubUnreachable(SetupError):
    """Trying again later may work."""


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
    """Blocks on disk and network."""
    path = Path(source).expanduser()
    if path.exists():
        return _read(path if path.is_dir() else path.parent)
    if cached := _HUB_CACHE_PATH.search(source):  # a path on the backend's own disk
        source, revision = f"{cached[1]}/{cached[2]}", cached[3]
    source = re.sub(r"^https://huggingface\.co/|/+$", "", source)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise SetupError(f"{source!r} is neither a folder here nor a Hub repository")
    return _read(_download(source, revision))


def _download(repository: str, revision: str | None) -> Path:
    # Imported late: it takes longer to load than the rest of the gateway.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=_WANTED))
    except errors.RevisionNotFoundError:
        if revision is None:
            raise SetupError(f"{repository} has no main branch") from None
        return _download(repository, None)
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"{repository} is not a folder here, and the Hub has no such repository or keeps it "
            "gated (set HF_TOKEN)"
        ) from None
    except Exception as error:  # the client's network errors have no common base
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.ENOSPC):
            raise HubUnreachable(
                f"the files of {repository} cannot be saved ({error.strerror}); "
                "set HF_HOME to a writable folder"
            ) from None
        raise HubUnreachable(
            f"{repository} is not a folder here, and the Hub did not give it "
            f"({type(error).__name__})"
        ) from None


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


def _read(folder: Path) -> ModelFiles:
    config = _read_json(folder / "special_tokens_map.json") | {
        name: value for name, value in _read_json(folder / "tokenizer_config.json").items() if value
    }
    model = _read_json(folder / "config.json")
    templates = _templates(folder, config)
    vocabulary = None
    if (folder / "tokenizer.json").exists():
        vocabulary = Vocabulary(folder / "tokenizer.json")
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
