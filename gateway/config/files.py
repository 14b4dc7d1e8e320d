"""The files that settings come from, read so that a later change can be noticed."""

import codecs
import os
import stat
from pathlib import Path
from typing import NamedTuple

from gateway.core.errors import SetupError


class Stamp(NamedTuple):
    """Differs after any write, and after a swap of the file or of a link on the way to it."""

    inode: int = 0
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0


MISSING, PIPE = Stamp(inode=-1), Stamp(inode=-2)


def stamp_of(path: Path) -> Stamp:
    try:
        found = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return MISSING
    if not stat.S_ISREG(found.st_mode):
        return PIPE
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Files:
    """One reading of the files."""

    def __init__(self, earlier: "Files | None" = None) -> None:
        self.stamps: dict[Path, Stamp] = {}  # from just before each was read, or could not be
        self.contents: dict[Path, bytes] = {}
        if earlier:  # a pipe, such as /dev/stdin, can be read only once
            pipes = (path for path in earlier.contents if earlier.stamps[path] == PIPE)
            self.contents = {path: earlier.contents[path] for path in pipes}
            self.stamps = dict.fromkeys(self.contents, PIPE)

    def read(self, path: Path, called: str | None = None) -> bytes:
        """If there is no such file, errors say `called` in place of its path."""
        if path not in self.contents:
            self.stamps[path] = stamp_of(path)
            try:
                self.contents[path] = Path(os.path.expanduser(path)).read_bytes()
            except OSError as error:
                name = called if called and self.stamps[path] == MISSING else path
                raise SetupError(f"cannot read {name}: {error.strerror}") from None
            except ValueError:
                name = called or repr(str(path))
                raise SetupError(f"cannot read {name}: no file can have such a name") from None
        return self.contents[path]

    def text(self, path: Path, called: str | None = None) -> str:
        data = self.read(path, called)
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return data.decode("utf-16" if utf16 else "utf-8-sig")
        except UnicodeError:
            raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
