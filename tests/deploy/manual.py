"""Reads the examples and tables of a page under docs/."""

import re
import shlex

from tests.support.gateway import REPOSITORY


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPOSITORY / "docs" / page).read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def table(page, heading):
    """The rows of the first table under a heading, each as its cells."""
    section = (REPOSITORY / "docs" / page).read_text().split(f"# {heading}\n")[1]
    rows = re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()[2:]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)
