"""Text from a model or a backend, made safe to print."""

import click


def printable(text: str) -> str:
    """One line, with control and invisible characters spelled out as in a Python string."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def heading(text: str) -> str:
    return click.style(printable(text), bold=True)
