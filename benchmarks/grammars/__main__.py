"""python -m benchmarks.grammars FOLDER [--engines tgi llguidance] [--sample 500] [--seed 1]

FOLDER is your copy of JSONSchemaBench's `maskbench/data`, whose files have a schema and tests, or
of its `data`, whose files are bare schemas. docs/formats.md has the results.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.grammars.engines import ENGINES
from benchmarks.grammars.measure import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["tgi", "llguidance"])
    parser.add_argument("--sample", type=int, help="measure this many schemas, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same sample")
    parser.add_argument("--verbose", action="store_true", help="name each schema that falls short")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.json"))
    if not paths:
        parser.error(f"{options.folder} has no JSON files")
    random.Random(options.seed).shuffle(paths)
    totals = {name: Counter[str]() for name in options.engines}
    for path in paths[: options.sample]:
        given = json.loads(path.read_text(encoding="utf-8"))
        case = given if {"schema", "meta"} <= given.keys() else {"schema": given}
        for name, total in totals.items():
            counts = measure(ENGINES[name], case)
            total.update(counts)
            short = counts["failed"] or counts["any object"] or counts["written"] < counts["valid"]
            if options.verbose and short:
                print(name, path.name, dict(counts), file=sys.stderr)
    print("| Engine | Accepted | Not compiled | Any object | Valid written | Invalid ruled out |")
    print("|---|---|---|---|---|---|")
    for name, total in totals.items():
        cells = [
            _share(total["accepted"], total["schemas"]),
            str(total["failed"]),
            _share(total["any object"], total["accepted"]) if name == "tgi" else "",
            _share(total["written"], total["valid"]),
            _share(total["ruled_out"], total["invalid"]),
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.2%})" if whole else ""


if __name__ == "__main__":
    main()
