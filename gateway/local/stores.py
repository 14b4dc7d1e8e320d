"""Where a model's files are: a folder, or a Hub repository and its copy in the Hub's cache."""

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from gateway.core.errors import SetupError

_LISTING_TIMEOUT = 10


class FileSource(Protocol):
    name: str
    revision: str
    """Changes whenever the files do."""
    files: list[str]

    def fetch(self, files: Sequence[str]) -> Path:
        """The folder that now holds these files."""


def _listing(folder: Path) -> list[str]:
    # Large repositories keep each quantisation in a subfolder.
    found = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(file.relative_to(folder).as_posix() for file in found if file.is_file())


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self.name = self._path.name
        self.files = _listing(self._path)
        stats = {file: (self._path / file).stat() for file in self.files}
        state = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
        self.revision = hashlib.sha256(ascii((self._path, state)).encode()).hexdigest()[:40]

    def fetch(self, files: Sequence[str]) -> Path:
        return self._path


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        try:
            info = huggingface_hub.model_info(name, timeout=_LISTING_TIMEOUT)
        # Which HTTP library's errors come through depends on huggingface_hub's version.
        except Exception as error:
            snapshot = self._cached_snapshot()
            if snapshot is None:
                raise self._refusal(error) from None
            self.revision = snapshot.name
            self.files = _listing(snapshot)
        else:
            self.revision = str(info.sha)
            self.files = sorted(file.rfilename for file in info.siblings or [])

    def fetch(self, files: Sequence[str]) -> Path:
        cached = [
            huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            for file in files
        ]
        missing = [
            file for file, path in zip(files, cached, strict=True) if not isinstance(path, str)
        ]
        if not missing:
            return Path(str(cached[0]).removesuffix(files[0]))
        print(f"Downloading {', '.join(missing)} from {self.name}", file=sys.stderr)
        try:
            # The first comes by branch. Only then does the cache record which commit the branch
            # is at, which an offline start needs. A mirror's listing may name another commit.
            folder = self._download(files[0], None)
            self.revision = folder.name
            for file in files[1:]:
                self._download(file, self.revision)
        except Exception as error:
            raise self._refusal(error) from None
        return folder

    def _download(self, file: str, revision: str | None) -> Path:
        """Gives the folder of the commit that the file came from."""
        path = huggingface_hub.hf_hub_download(self.name, file, revision=revision)
        return Path(path).parents[file.count("/")]

    def _cached_snapshot(self) -> Path | None:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, local_files_only=True, ignore_patterns="*"
                )
            )
        except (LocalEntryNotFoundError, HFValidationError):
            return None

    def _refusal(self, error: Exception) -> SetupError:
        if isinstance(error, GatedRepoError):
            return SetupError(
                f"{self.name!r} is gated. Accept its terms on the Hub and set HF_TOKEN."
            )
        if isinstance(error, HFValidationError) or (
            isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        ):
            return SetupError(
                f"{self.name!r} is not a file, a folder or a Hub repository that can be read. "
                "Check the spelling, and set HF_TOKEN if the repository is private."
            )
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        return SetupError(
            f"Could not download {self.name!r} ({cause}). Check the network and the free disk "
            "space, or name a GGUF file on this machine."
        )
