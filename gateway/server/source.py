"""Where a server's settings come from, so that they can be read again in the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.files import Files
from gateway.config.settings import Settings
from gateway.config.sources import load_settings, settings_file
from gateway.core.request import Json


@dataclass(frozen=True)
class Version:
    """What a worker serves by. It is whole, so a new worker is safe from files that are not."""

    settings: Settings
    tls_identity: bytes | None = field(repr=False)


@dataclass(frozen=True, repr=False)
class Source:
    flags: Json
    config: str | None
    environment: Mapping[str, str]

    @property
    def path(self) -> Path | None:
        name = settings_file(self.config, self.environment)
        return Path(name) if name else None

    def read(self, files: Files) -> Settings:
        return load_settings(self.flags, self.config, self.environment, files)
