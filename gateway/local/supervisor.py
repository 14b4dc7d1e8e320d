"""Starts the engine's process, and starts it again when it dies."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from gateway.core.errors import SetupError
from gateway.local import child

log = logging.getLogger(__name__)

_FIRST_DELAY = 0.5
_LONGEST_DELAY = 30.0
# After this many seconds of running, a crash is no longer part of a crash loop.
_SETTLED = 60.0
_LLAMA_ERROR = re.compile(r"^[\d.]+ E (?:\w+ +)?\w+: +")


class _Failed(Exception):
    """The process ended before it was ready."""


class Supervisor:
    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` are those that `child.py` takes, but for the port."""
        self._settings = settings | {"port": 0}
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = threading.Event()
        # Held around a spawn, so that stop() never misses a process that is being started.
        self._spawning = threading.Lock()
        self._watcher = threading.Thread(target=self._keep_running, name="engine", daemon=True)

    def start(self) -> str:
        """Returns the engine's URL, which stays the same across restarts."""
        try:
            url = self._launch()
        except _Failed as failure:
            raise SetupError(
                f"llama.cpp could not load {self._settings['gguf']!r} ({failure}). Download the "
                "file again, name another GGUF, or lower context_length if memory is short."
            ) from None
        self._settings["port"] = urlsplit(url).port
        self._watcher.start()
        return url

    def stop(self) -> None:
        with self._spawning:
            self._stopping.set()
        if self._process is None:
            return
        self._process.kill()  # it has nothing to save
        if self._watcher.is_alive():
            self._watcher.join()
        self._reap()

    def _launch(self) -> str:
        with self._spawning:
            if self._stopping.is_set():
                raise _Failed("stopped")
            self._process = process = subprocess.Popen(
                # -P: neither the current folder nor the script's own may shadow a module.
                [sys.executable, "-P", child.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Otherwise ggml attaches a debugger when it aborts, which delays the restart.
                env=os.environ | {"GGML_NO_BACKTRACE": "1"},
                # Out of reach of the terminal's Ctrl-C, so that the gateway can drain.
                start_new_session=True,
            )
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(self._settings).encode() + b"\n")
            process.stdin.flush()
        said = []
        for line in self._output():
            if line.startswith(child.READY):
                return line.removeprefix(child.READY)
            said.append(line)
        # The cause is llama.cpp's first error line, or else the last line of a Python traceback.
        causes = [_LLAMA_ERROR.sub("", line) for line in said if _LLAMA_ERROR.match(line)]
        ending = self._reap()
        raise _Failed(next(iter(causes + said[-1:]), ending))

    def _keep_running(self) -> None:
        delay = _FIRST_DELAY
        while True:
            started = time.monotonic()
            # The rest of its output is dropped: errors about a request may quote the request.
            last = deque(self._output(), maxlen=1)
            aborted = [line for line in last if "GGML_ASSERT" in line]
            problem = ": ".join([f"ended ({self._reap()})", *aborted])
            if time.monotonic() - started > _SETTLED:
                delay = _FIRST_DELAY
            while problem:
                if self._stopping.is_set():
                    return
                log.error("The local engine %s. Restarting it in %g s.", problem, delay)
                self._stopping.wait(delay)
                delay = min(delay * 2, _LONGEST_DELAY)
                problem = self._relaunch()
            log.info("The local engine is running again.")

    def _relaunch(self) -> str:
        """Returns what went wrong, if anything did."""
        try:
            self._launch()
        except (_Failed, OSError) as failure:
            return f"did not start ({failure})"
        return ""

    def _output(self) -> Iterator[str]:
        assert self._process and self._process.stdout
        for raw in self._process.stdout:
            if line := raw.decode(errors="replace").strip():
                yield line

    def _reap(self) -> str:
        """Waits for the process, closes its pipes and says how it ended."""
        assert self._process
        with suppress(BrokenPipeError), self._process:
            self._process.wait()
        code = self._process.returncode
        return f"signal {-code}" if code < 0 else f"exit status {code}"
