"""Standard output and standard error, written so that a reader who stops delays no request."""

import atexit
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, TextIO
from weakref import WeakSet

from prometheus_client import Counter

_MOST_BYTES = 4 * 1024 * 1024  # waiting to be written; further lines are dropped
_ATOMIC_WRITE = 4096  # larger writes to a pipe may mix with another worker's
_FLUSH_SECONDS = 0.5


class Outlet:
    """One of the process's two streams. Only a thread of its own ever waits for the reader."""

    def __init__(self, name: Literal["stdout", "stderr"], delay: float = 0) -> None:
        """Lines are gathered for `delay` seconds, to save system calls."""
        self.name = name
        self.drop_counters: WeakSet[Counter] = WeakSet()  # one for each gateway in the process
        self._delay = delay
        self._lines: deque[bytes] = deque()
        self._taken = self._done = 0  # bytes
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._gave_up_at = -1  # `_done` when a flush last timed out

    def write(self, line: bytes) -> None:
        """The line includes its newline."""
        with self._lock:
            if self._taken - self._done + len(line) > _MOST_BYTES:
                return self._count_dropped(1)
            self._taken += len(line)
            self._lines.append(line)
            if len(self._lines) == 1:
                self._wake_writer()
        return None

    def flush(self) -> None:
        """Waits for the lines so far, for as long as their reader keeps up, within reason."""
        with self._changed:
            wanted, give_up = self._taken, time.monotonic() + 4 * _FLUSH_SECONDS
            while self._gave_up_at != self._done < wanted and time.monotonic() < give_up:
                if not self._changed.wait(_FLUSH_SECONDS):
                    self._gave_up_at = self._done

    def _wake_writer(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
            self._thread.start()
            atexit.register(self.flush)
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            time.sleep(self._delay)
            with self._changed:
                lines, self._lines = self._lines, deque()
            stream = getattr(sys, self.name)
            for batch in _batches(lines, _MOST_BYTES if _is_file(stream) else _ATOMIC_WRITE):
                self._send(stream, batch)

    def _send(self, stream: TextIO, batch: list[bytes]) -> None:
        data, lost = b"".join(batch), 0
        try:
            _write(stream, data)
        except (OSError, ValueError, AttributeError):  # it is closed, or the disk is full
            lost = len(batch)
        with self._changed:
            self._count_dropped(lost)
            self._done += len(data)
            self._changed.notify_all()

    def _count_dropped(self, lines: int) -> None:
        for counter in list(self.drop_counters) if lines else ():
            counter.inc(lines)


def _batches(lines: deque[bytes], most: int) -> Iterator[list[bytes]]:
    while lines:
        batch = [lines.popleft()]
        size = len(batch[0])
        while lines and (size := size + len(lines[0])) <= most:
            batch.append(lines.popleft())
        yield batch


def _is_file(stream: TextIO) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    return False


def _write(stream: TextIO, data: bytes) -> None:
    if stream not in (sys.__stdout__, sys.__stderr__):  # replaced, as in a notebook
        stream.write(data.decode())
        stream.flush()
        return
    # Not through the stream: a thread that is stuck there holds a lock which the exit needs.
    descriptor = stream.fileno()
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # whoever shares the pipe has made it non-blocking
            select.select([], [descriptor], [])


STDOUT = Outlet("stdout", delay=0.05)
STDERR = Outlet("stderr")
