"""Reads the settings again on SIGHUP or a change of their files. One process does it for all."""

import asyncio
import logging
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

from gateway.app import NotAnswering
from gateway.config.changes import with_keys_of, without_restart
from gateway.config.cuts import being_written, secret_cut, settings_cut
from gateway.config.files import MISSING, Files, Stamp, stamp_of
from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.server.source import Source, Version
from gateway.server.tls import NotYetValid, read_identity

log = logging.getLogger("gateway")
T = TypeVar("T")

_LOOK_SECONDS, _CLOSE_LOOK_SECONDS = 0.2, 0.05
_STILL_SECONDS = 1.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 10.0
_REMEMBERED = 64  # earlier texts of the settings file, which are whole if they come back


class Target(Protocol):
    """The one process that serves, or the supervisor of several."""

    async def attempt(self, version: Version) -> None:
        """Raises `SetupError` if the version cannot be served."""

    async def hurry(self) -> None:
        """Stops waiting for new backends, since a newer version is due."""

    async def settle(self, version: Version, outcome: Json | None) -> None:
        """This version is in force, whatever was attempted. A new `outcome` is counted."""


class _StillOpen(SetupError):
    pass


class Reloader:
    def __init__(self, source: Source, files: Files, version: Version) -> None:
        """`version` is what was made of `files` at start-up."""
        self.version = version
        self._source = source
        self._in_force = files
        self._stamps = files.stamps  # of the last reading, whatever came of it
        self._moved: set[Path] = set()  # last changed by a swap, and not by a write in place
        self._whole = deque([self._digest(files)], _REMEMBERED)
        self._asked = asyncio.Event()
        self._retry_at = float("inf")
        self._retry_pause = _FIRST_RETRY_SECONDS
        self._problem: str | None = None
        self._overtaken = False
        # Its own, so that a revocation never waits for a thread.
        self._thread = ThreadPoolExecutor(1, "gateway-reload")

    async def run(self, target: Target) -> NoReturn:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._asked.set)
        async with asyncio.TaskGroup() as tasks:
            reload: asyncio.Task[None] | None = None
            while True:
                news = await self._until_due()
                if reload and not reload.done():
                    self._overtaken = True
                    await target.hurry()
                    await reload
                self._overtaken, self._retry_at = False, float("inf")
                files = Files(self._in_force)
                found = await self._in_thread(self._read, files)
                if await self._in_thread(self._were_still, files):
                    reload = tasks.create_task(self._reload(target, files, found, news))

    async def _until_due(self) -> bool:
        """True for a change or a signal, and false for another try at the same files."""
        seen, since = self._stamps, time.monotonic()
        asked, pause = False, _LOOK_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), pause)
            asked |= self._asked.is_set()
            self._asked.clear()
            stamps = await self._in_thread(_stamps_of, list(seen))
            changed = {path for path in stamps if stamps[path] != self._stamps[path]}
            if stamps != seen:
                self._note_moves(seen, stamps)
                seen, since, pause = stamps, time.monotonic(), _CLOSE_LOOK_SECONDS
            if not changed and (asked or time.monotonic() >= self._retry_at):
                return asked
            # A signal says that the file is ready, but one that is written in place may not be.
            ready = asked and changed <= self._moved
            if changed and (ready or time.monotonic() - since >= _STILL_SECONDS):
                self._stamps = stamps
                return True

    def _note_moves(self, before: dict[Path, Stamp], after: dict[Path, Stamp]) -> None:
        for path, stamp in after.items():
            if stamp.inode != before[path].inode and MISSING not in (stamp, before[path]):
                self._moved.add(path)
            elif stamp[:3] != before[path][:3]:  # more than its owner or mode has changed
                self._moved.discard(path)

    def _were_still(self, files: Files) -> bool:
        """Whether the reading counts. If not, a stamp is left that brings another."""
        waited_for, self._stamps = self._stamps, dict(files.stamps)
        still = True
        for path, stamp in files.stamps.items():
            fresh = abs(time.time() - stamp.modified_ns / 1e9) < _STILL_SECONDS
            expected = waited_for.get(path, MISSING if fresh else stamp)
            if not expected == stamp == stamp_of(path):
                self._stamps[path], still = Stamp(stamp.inode), False
        return still

    def _read(self, files: Files) -> tuple[Version, list[str]] | SetupError:
        try:
            wanted = self._source.read(files)
            settings, waiting = without_restart(wanted, self.version.settings)
            identity = read_identity(settings, files, self.version.tls_identity)
            self._check_whole(files, {Path(key.key_file) for key in settings.keys if key.key_file})
        except SetupError as error:
            return type(error)(str(error))  # without the traceback, which holds the files
        except Exception as error:  # no file may end the gateway. The text might quote a secret
            return SetupError(f"reading the settings failed with {type(error).__name__}")
        return Version(settings, identity), waiting

    def _check_whole(self, files: Files, key_files: set[Path]) -> None:
        before = self._in_force
        changed = [
            path for path, data in files.contents.items() if data != before.contents.get(path)
        ]
        if path := being_written(changed):
            raise _StillOpen(f"{path} is still open for writing")
        for path in before.contents.keys() & changed:
            is_new_text = path == self._source.path and self._digest(files) not in self._whole
            if is_new_text or path in key_files:
                find_cut = settings_cut if is_new_text else secret_cut
                if sign := find_cut(before.text(path), files.text(path), path not in self._moved):
                    raise SetupError(f"{path} seems cut short: {sign}")

    def _digest(self, files: Files) -> bytes:
        path = self._source.path
        return sha256(files.contents[path]).digest() if path else b""

    async def _reload(
        self,
        target: Target,
        files: Files,
        found: tuple[Version, list[str]] | SetupError,
        news: bool,
    ) -> None:
        if isinstance(found, SetupError):
            return await self._reject(target, found, news)
        version, waiting = found
        try:
            await target.attempt(version)
        except SetupError as error:
            if isinstance(error, NotAnswering):
                settings = with_keys_of(version.settings, self.version.settings)
                self.version = replace(self.version, settings=settings)
            return await self._reject(target, error, news)
        self.version, self._in_force, self._problem = version, files, None
        self._whole.append(self._digest(files))
        await target.settle(version, _outcome("applied", None, waiting))
        log.info("Reloaded the settings")
        if waiting:
            log.warning("These changes need a restart: %s", ", ".join(waiting))
        return None

    async def _reject(self, target: Target, error: SetupError, news: bool) -> None:
        problem = str(error)
        if isinstance(error, NotAnswering | NotYetValid | _StillOpen):
            longer = min(2 * self._retry_pause, _LONGEST_RETRY_SECONDS)
            self._retry_pause = _FIRST_RETRY_SECONDS if news else longer
            self._retry_at = time.monotonic() + self._retry_pause
            problem += "; this is tried again until it passes"
        cut_short = self._overtaken and isinstance(error, NotAnswering)
        if cut_short or (problem == self._problem and not news):
            return await target.settle(self.version, None)
        self._problem = problem
        await target.settle(self.version, _outcome("rejected", problem, []))
        return log.error("The settings were not reloaded: %s", problem)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def _stamps_of(paths: list[Path]) -> dict[Path, Stamp]:
    return {path: stamp_of(path) for path in paths}


def _outcome(result: str, error: str | None, needs_restart: list[str]) -> Json:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {"time": now, "result": result, "error": error, "needs_restart": needs_restart}
