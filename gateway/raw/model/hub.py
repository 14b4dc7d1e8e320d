"""A model's files on the Hugging Face Hub, and in its cache on disk. All of this blocks."""

import errno
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from gateway.core.errors import SetupError

_WANTED = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
_CACHE_PATH = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")
_ANSWER_SECONDS = 4


class HubUnreachable(SetupError):
    """Trying again later may work."""


class HubAway(HubUnreachable):
    """And nothing on this side needs to change for that."""


class Repository(NamedTuple):
    name: str
    revision: str | None


def locate(source: str, revision: str | None) -> Path | Repository:
    path = Path(source).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if found := _CACHE_PATH.search(source):  # a path on the backend's own disk
        source, revision = f"{found[1]}/{found[2]}", found[3]
    source = re.sub(r"^https://huggingface\.co/|/+$", "", source)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise SetupError(f"{source!r} is neither a folder here nor a Hub repository")
    return Repository(source, revision)


def download(repository: Repository) -> Path:
    # Imported late: it takes longer to load than the rest of the gateway.
    from huggingface_hub import errors

    name = repository.name
    try:
        return _fetch(repository)
    except SetupError:
        raise
    except errors.RevisionNotFoundError:
        if repository.revision is None:
            raise SetupError(f"{name} has no main branch") from None
        return download(Repository(name, None))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        failure = SetupError(
            f"{name} is not a folder here, and the Hub has no such repository or keeps it gated "
            "(set HF_TOKEN)"
        )
    except Exception as error:  # the client's network errors have no common base
        failure = _unreachable(name, error)
    if not isinstance(failure, HubAway) and (folder := _snapshot(repository)):
        return folder
    raise failure


def _unreachable(name: str, error: Exception) -> HubUnreachable:
    from huggingface_hub import errors

    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.ENOSPC):
        return HubUnreachable(
            f"the files of {name} cannot be saved ({error.strerror}); "
            "set HF_HOME to a writable folder"
        )
    kind = HubUnreachable if isinstance(error, errors.OfflineModeIsEnabled) else HubAway
    cause = type(error).__name__
    return kind(f"{name} is not a folder here, and the Hub did not give it ({cause})")


def _fetch(repository: Repository) -> Path:
    """`snapshot_download` waits without a deadline, in threads that the exit has to wait for."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    name, revision = repository
    listing = HfApi().model_info(name, revision=revision, timeout=_ANSWER_SECONDS)
    folder = None
    for file in (one.rfilename for one in listing.siblings or ()):
        if any(fnmatchcase(file, pattern) for pattern in _WANTED):
            path = Path(hf_hub_download(name, file, revision=revision))
            folder = path.parents[file.count("/")]
    if folder is None:
        raise SetupError(f"{name} has no tokenizer.json, tokenizer_config.json or chat template")
    return folder


def cached(repository: Repository) -> Path | None:
    """This revision's files, or else the newest of another's."""
    from huggingface_hub import constants

    if folder := _snapshot(repository):
        return folder
    own = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.name.split("/")]))
    configs = [one for one in own.glob("snapshots/*/tokenizer_config.json") if one.exists()]
    return max(configs, key=lambda one: one.lstat().st_mtime).parent if configs else None


def _snapshot(repository: Repository) -> Path | None:
    from huggingface_hub import snapshot_download

    name, revision = repository
    with suppress(OSError, ValueError):
        folder = snapshot_download(
            name, revision=revision, allow_patterns=_WANTED, local_files_only=True
        )
        return Path(folder)
    return None
