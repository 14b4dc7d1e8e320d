import asyncio
import json
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks import tgi
from benchmarks.client import Failure
from benchmarks.fleet.abuse.scenario import abuse
from benchmarks.fleet.crashes import crashes
from benchmarks.fleet.engines import engines
from benchmarks.fleet.fairness import fairness
from benchmarks.fleet.faults import faults
from benchmarks.fleet.findings import Findings
from benchmarks.fleet.leaks import leaks
from benchmarks.fleet.limits import limits
from benchmarks.fleet.reloads import reloads
from benchmarks.lab import Lab, open_lab, run

SCENARIOS: dict[str, Callable[[Lab, bool], Coroutine[Any, Any, Findings]]] = {
    scenario.__name__: scenario
    for scenario in (faults, crashes, leaks, limits, engines, abuse, fairness, reloads)
}


async def _play(name: str, quick: bool) -> Findings:
    tgi.vocabulary()
    with open_lab() as lab:
        try:
            found = await SCENARIOS[name](lab, quick)
        except (Failure, ConnectionError, TimeoutError) as error:
            found = Findings(problems=[str(error) or "a request or a restart never ended"])
        # Nothing may start a process again once the lab has ended them.
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        for process in lab.processes:
            log = process.log.read_text(errors="replace")
            if process.log.stem.startswith("gateway") and found.problems and process.status:
                found.problems.append(f"It ended with {process.status}. {process.last_words()}")
            if (start := log.find('  File "')) >= 0:
                found.problems.append(f"{process.log.stem} logged:\n{log[start : start + 1500]}")
    return found


@click.command()
@click.option("--only", type=click.Choice(list(SCENARIOS)), multiple=True, help="Repeatable.")
@click.option(
    "--quick", is_flag=True, help="Short forms, which report times and do not judge them."
)
@click.option("--json", "file", type=click.Path(dir_okay=False, path_type=Path), help="Write here.")
def main(only: tuple[str, ...], quick: bool, file: Path | None) -> None:
    """Put real gateway processes through faults, floods and heavy input, on loopback.

    The status is 1 if any scenario fails.
    """
    results = {}
    for name in only or SCENARIOS:
        found = results[name] = run(_play(name, quick))
        found.print(SCENARIOS[name].__doc__ or name)
    if file:
        file.write_text(json.dumps({name: asdict(one) for name, one in results.items()}, indent=1))
    if failed := [name for name, found in results.items() if found.problems]:
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
