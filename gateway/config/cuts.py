"""Signs that a file was cut short. What is left of YAML is often still valid."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_END_MARK = "..."  # YAML's own


def settings_cut(before: str, now: str, in_place: bool) -> str | None:
    """Why the text of a settings file seems cut, if it does.

    A file that was moved into place was finished first, so only its end mark is asked for. The
    loss of the last line or entry cannot be told from an edit, and must pass: it may revoke a key.
    """
    if _meant(before)[-1:] == [_END_MARK] != _meant(now)[-1:]:
        return f"it no longer ends with the line `{_END_MARK}`"
    if not in_place or len(now) >= len(before):
        return None
    if _ends_inside_a_line(before, now) or _lost_its_last_line_break(before, now):
        return "its last line has no end. If it is whole, add a line break"
    beginning = before.startswith(now) and not _one_entry(_meant(before[len(now) :]))
    if beginning or _names_lost_at_the_end(before, now) > 1:
        return "its end is missing. If it is whole, add a last line such as `# end`"
    return None


def secret_cut(before: str, now: str, in_place: bool) -> str | None:
    """The first letters of a key must not become a key."""
    if in_place and _ends_inside_a_line(before, now):
        return "it ends inside a key. If it is whole, add a line break"
    return None


def _ends_inside_a_line(before: str, now: str) -> bool:
    rest = before.removeprefix(now)
    return before.startswith(now) and not now.endswith("\n") and rest[:1] not in ("", "\r", "\n")


def _lost_its_last_line_break(before: str, now: str) -> bool:
    """Scripts leave it out when they join lines or write JSON, but then the end is plain to see."""
    ends_as_before = now.splitlines()[-1:] == before.splitlines()[-1:]
    is_whole = (ends_as_before and not before.startswith(now)) or now.lstrip().startswith("{")
    return before.endswith("\n") and not (now.endswith("\n") or is_whole)


def _names_lost_at_the_end(before: str, now: str) -> int:
    """For a text that has other changes too: the keys and models that followed its last line."""
    old, new = before.splitlines(), now.splitlines()
    if not new or new[-1] not in old:
        return 0
    following = old[len(old) - old[::-1].index(new[-1]) :]
    return sum("name:" in line for line in set(_meant("\n".join(following))) - set(new))


def _meant(text: str) -> list[str]:
    """The lines that are neither blank nor comments."""
    return [line.rstrip() for line in text.splitlines() if line.strip()[:1] not in ("", "#")]


def _one_entry(lines: list[str]) -> bool:
    """Whether the lines are one setting or one item of a list, and not a whole section."""
    if len(lines) < 2:
        return True
    first, *rest = lines
    if not first.startswith((" ", "-")):
        return False
    return all(_depth(line) > _depth(first) for line in rest)


def _depth(line: str) -> tuple[int, bool]:
    """A list's items may stand straight under its name."""
    text = line.lstrip(" ")
    return len(line) - len(text), text.startswith("-")


def being_written(paths: Iterable[Path]) -> Path | None:
    """One that a process has open for writing. Only Linux tells, and only of those it shows."""
    wanted = {os.path.realpath(os.path.expanduser(path)): path for path in paths}
    for link in _open_files() if wanted else ():
        with suppress(OSError):  # closed meanwhile
            if (path := wanted.get(os.readlink(link))) and os.lstat(link).st_mode & stat.S_IWUSR:
                return path
    return None


def _open_files() -> Iterator[str]:
    for process in filter(str.isdigit, _listed("/proc")):
        yield from (f"/proc/{process}/fd/{number}" for number in _listed(f"/proc/{process}/fd"))


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
