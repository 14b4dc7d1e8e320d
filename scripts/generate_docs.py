"""Rewrites the generated blocks of the docs. Run it with the project's Python."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

from msgspec.structs import fields
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from gateway.config.settings import Key, ModelEntry, ModelOptions, Settings
from gateway.config.sources import LISTS, flag_name
from gateway.core.request import Sampling
from gateway.upstream.dialects import DIALECTS
from gateway.upstream.dialects.base import Capabilities

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

NEWEST = (999,)
# Enough to meet every version at which a dialect's capabilities change.
VERSIONS = [(a, b, c) for a in range(5) for b in range(60) for c in range(20)]


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (head, *rows)]
    return "".join([lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def treatment(can: Capabilities) -> dict[str, str]:
    """What becomes of each part of a request."""

    def sent(able: bool, otherwise: str = "refused") -> str:
        return "forwarded" if able else otherwise

    hints = [one.name for one in fields(Sampling) if one.name not in ("temperature", "logit_bias")]
    return {
        "`temperature`": "forwarded",
        **{f"`{name}`": sent(name in can.hints, "ignored") for name in hints},
        "`logit_bias`": sent(can.logit_bias),
        "`stop`": f"gateway, and {can.stops} forwarded" if can.stops else "gateway",
        "`n`, batches": "gateway",
        "Token-id prompts": sent(can.token_ids, "gateway"),
        "`top_logprobs`": sent(can.top_logprobs),
        "Prompt logprobs": sent(can.prompt_logprobs),
        "Their alternatives": sent(can.prompt_top_logprobs),
        "JSON formats, forced calls": sent(can.json_schema),
        "Regex formats": sent(can.regex),
        "`adapter_id`": sent(can.adapters),
    }


def column(name: str) -> dict[str, str]:
    """The newest version's treatment, with the version that changed it and what came before."""
    capabilities = DIALECTS[name].capabilities
    cells = treatment(capabilities(NEWEST))
    before = capabilities(VERSIONS[0])
    for version in VERSIONS:
        if (now := capabilities(version)) != before:
            old, new = treatment(before), treatment(now)
            for row in cells:
                if old[row] != new[row]:
                    cells[row] += f" ({old[row]} before {'.'.join(map(str, version))})"
            before = now
    return cells


def capabilities() -> str:
    columns = [column(name) for name in DIALECTS]
    rows = [[row, *(cells[row] for cells in columns)] for row in columns[0]]
    return table(["", *(f"`{name}`" for name in DIALECTS)], rows)


def setting_row(name: str, field: FieldInfo) -> list[str]:
    default = None if field.is_required() else field.default
    shown = "" if default in (None, []) or isinstance(default, BaseModel) else f"`{default}`"
    meaning = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{one}`' for one in get_args(field.annotation))}."
    flag = f" (`{flag_name(name)}`)" if name in LISTS else ""
    return [f"`{name}`{flag}", shown.lower() if isinstance(default, bool) else shown, meaning]


def settings() -> str:
    own = {n: one for n, one in Settings.model_fields.items() if n not in ModelOptions.model_fields}
    sections = [
        ("The gateway", "", own),
        ("A model", f"{ModelOptions.__doc__}\n\n", ModelOptions.model_fields),
        (
            "A local model, or a split",
            "An entry of `models` with no backends.\n\n",
            {name: ModelEntry.model_fields[name] for name in ("local", "split")},
        ),
        ("A key", "Each entry of `keys`.\n\n", Key.model_fields),
    ]
    return "\n".join(
        f"## {title}\n\n{lead}"
        + table(
            ["Setting", "Default", "Meaning"],
            [setting_row(name, field) for name, field in listed.items()],
        )
        for title, lead, listed in sections
    )


GENERATORS: dict[str, Callable[[], str]] = {"capabilities": capabilities, "settings": settings}


def regenerated(page: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}{GENERATORS[block[2]]()}{block[3]}", page)


def main() -> None:
    for path in sorted(DOCS.glob("*.md")):
        page = path.read_text(encoding="utf-8")
        if (fresh := regenerated(page)) != page:
            path.write_text(fresh, encoding="utf-8")
            print(f"Rewrote {path}")


if __name__ == "__main__":
    main()
