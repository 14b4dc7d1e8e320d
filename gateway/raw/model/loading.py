"""Gets a model's files within a deadline, and keeps trying for as long as the Hub is away."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

from gateway.core.errors import SetupError
from gateway.raw.model.files import ModelFiles, read_files
from gateway.raw.model.hub import HubAway, HubUnreachable, Repository, cached, download, locate
from gateway.resources.errands import Errand

log = logging.getLogger("gateway")

_PATIENCE_WITH_CACHE = 5
_PATIENCE = 20
_ABANDON_SECONDS = 600  # then another download starts beside it
_LONGEST_PAUSE = 30


class Loading:
    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source, self.revision = source, revision
        self.files: ModelFiles | None = None  # while there is a `problem`, those from the cache
        self.problem: SetupError | None = None
        self.was_delayed = False
        self._repository: Repository | None = None
        self._errand: Errand[ModelFiles] | None = None
        self._pause, self._retry_at = 1.0, 0.0

    @property
    def is_pending(self) -> bool:
        return isinstance(self.problem, HubUnreachable)

    @property
    def is_away(self) -> bool:
        return isinstance(self.problem, HubAway)

    def load(self) -> None:
        """Blocks, but waits for the Hub only so long. The download then goes on by itself."""
        try:
            place = locate(self.source, self.revision)
            if isinstance(place, Path):
                self.files = read_files(place)
                return
        except SetupError as error:
            self.problem = SetupError(str(error))
            return
        self._repository, stand_in = place, cached(place)
        errand = self._errand = Errand(partial(_downloaded, place))
        errand.block(_PATIENCE_WITH_CACHE if stand_in else _PATIENCE)
        self.problem = HubAway(f"the Hub has not given the files of {place.name} in time")
        if errand.done:
            self._collect(errand)
        self.was_delayed = self.is_pending
        if self.is_away and stand_in:
            with suppress(SetupError):
                self.files = read_files(stand_in)
        if self.is_away:
            meanwhile = "Its cached files are used" if self.files else "It is tried again"
            log.warning("%s until the Hub answers: %s", meanwhile, self.problem)

    def has_news(self) -> bool:
        """Does not block. Call it now and then, to have it try again."""
        if not (self.is_pending and self._repository):
            return False
        errand = self._errand
        if errand and errand.done:
            self._collect(errand)
            if self.problem is None:
                log.info("The Hub has given the files of %s", self._repository.name)
            return not self.is_pending
        if monotonic() >= (errand.started + _ABANDON_SECONDS if errand else self._retry_at):
            self._errand = Errand(partial(_downloaded, self._repository))
        return False

    def _collect(self, errand: Errand[ModelFiles]) -> None:
        self._errand, self._retry_at = None, monotonic() + self._pause
        self._pause = min(_LONGEST_PAUSE, 2 * self._pause)
        try:
            self.files, self.problem = errand.result(), None
        except SetupError as error:
            self.problem = type(error)(str(error))


def _downloaded(repository: Repository) -> ModelFiles:
    folder = download(repository)
    try:
        return read_files(folder)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise SetupError(f"{folder} holds a file of the wrong shape: {error!r}") from None
