import asyncio
import json
import os
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import click

from benchmarks.lab import open_lab, run
from benchmarks.peers import PINS
from benchmarks.routing import report
from benchmarks.routing.fleet import Fleet
from benchmarks.routing.plan import LAYOUTS, Round, Timetable, figures
from benchmarks.routing.subjects import SUBJECTS, install
from benchmarks.routing.workloads import WORKLOADS, User, Writer

_STAGGER_SECONDS = 0.13  # or all fleets would want the CPU for the same request at the same time


async def _measure(
    users: Sequence[User], subjects: Sequence[str], timetable: Timetable
) -> dict[tuple[str, str], Round]:
    """Every subject in every layout, side by side."""
    fleets = {
        (layout, subject): Fleet(subject, LAYOUTS[layout], timetable)
        for layout, subject in product(LAYOUTS, subjects)
    }
    with ExitStack() as cleanup:
        lab = cleanup.enter_context(open_lab())
        for fleet in fleets.values():
            await fleet.start(lab, cleanup)
        runs = [one.measure(users, n * _STAGGER_SECONDS) for n, one in enumerate(fleets.values())]
        return dict(zip(fleets, await asyncio.gather(*runs), strict=True))


def _measure_each_seed(
    workload: str, seeds: range, subjects: Sequence[str], timetable: Timetable
) -> report.Results:
    rounds = [
        run(_measure(WORKLOADS[workload](Writer(seed), timetable.end), subjects, timetable))
        for seed in seeds
    ]
    return {
        layout: {name: [one[layout, name] for one in rounds] for name in subjects}
        for layout in LAYOUTS
    }


@click.command()
@click.option("--only", type=click.Choice(list(WORKLOADS)), multiple=True, help="Repeatable.")
@click.option("--subject", type=click.Choice(list(SUBJECTS)), multiple=True, help="Repeatable.")
@click.option("--seed", default=100, show_default=True, help="Of the first round's traffic.")
@click.option("--rounds", type=click.IntRange(1), default=1, help="Each has the next seed.")
@click.option("--quick", is_flag=True, help="A fifth as long, to see that everything works.")
@click.option("--json", "file", type=click.Path(dir_okay=False, path_type=Path), help="Write here.")
def main(
    only: tuple[str, ...],
    subject: tuple[str, ...],
    seed: int,
    rounds: int,
    quick: bool,
    file: Path | None,
) -> None:
    """Compare routers in front of simulated replicas, on loopback. It installs nginx and SMG.

    A wrong answer fails the run, unless a replica was killed. A missed target is only reported.
    """
    subjects = list(dict.fromkeys(subject or SUBJECTS))
    timetable = Timetable().scaled(0.2 if quick else 1)
    install(subjects)
    machine = f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}"
    seeds = range(seed, seed + rounds)
    print(f"{machine}, {PINS['smg']}. Seeds: {', '.join(map(str, seeds))}.")
    print("Times are to the first token.\n", flush=True)
    everything = {}
    for name in only or WORKLOADS:
        everything[name] = _measure_each_seed(name, seeds, subjects, timetable)
        report.print_figures(WORKLOADS[name].__doc__ or name, everything[name])
    report.print_targets(everything)
    if file:
        plain = {
            name: {
                layout: {subject: figures(*one)._asdict() for subject, one in measured.items()}
                for layout, measured in results.items()
            }
            for name, results in everything.items()
        }
        file.write_text(json.dumps(plain, indent=1) + "\n")


if __name__ == "__main__":
    main()
