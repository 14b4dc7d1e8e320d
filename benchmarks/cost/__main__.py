import json
import os
import platform
import signal
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from benchmarks import tgi
from benchmarks.client import Failure
from benchmarks.cost import report
from benchmarks.cost.sections import GATEWAY_ONLY, SECTIONS, Bench
from benchmarks.cost.subjects import SUBJECTS, gateway
from benchmarks.lab import Process, open_lab, program, run
from benchmarks.peers import PINS, install

_FILE = click.Path(dir_okay=False, writable=True, resolve_path=True, path_type=Path)


@contextmanager
def _profiled(subjects: dict[str, Process], file: Path | None) -> Iterator[None]:
    if file is None:
        yield
        return
    form = {".svg": "flamegraph", ".json": "speedscope"}.get(file.suffix, "raw")
    command = [program("py-spy"), "record", "--pid", str(subjects["gateway"].pid), "--nonblocking"]
    command += ["--rate", "500", "--format", form, "--output", str(file)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)


async def _measure(
    names: Sequence[str],
    sections: Sequence[str],
    rounds: int,
    scale: float,
    template: str | None,
    profile: Path | None,
) -> report.Figures:
    tgi.vocabulary()
    for name in names:
        install(name)
    everything: report.Figures = {}
    with open_lab() as lab:
        bench = Bench(lab, await lab.module("fast_backend").serving("/health"), rounds, scale)
        starters = dict(SUBJECTS)
        if template:
            starters["gateway"] = partial(gateway, chat_template=template)
        for name in names:
            bench.subjects[name] = await bench.warmed(starters[name](lab, bench.backend))
            click.echo(f"{name} runs as process {bench.subjects[name].pid}", err=True)
        with _profiled(bench.subjects, profile):
            for section in sections:
                figures: report.Figures = {}
                try:
                    async for row, values in SECTIONS[section](bench):
                        for figure, value in values.items():
                            figures.setdefault(figure, {}).setdefault(row, []).append(value)
                except ConnectionError as error:
                    raise Failure(f"a server went away during {section}: {error}") from None
                report.print_figures(SECTIONS[section].__doc__ or section, figures)
                everything |= figures
    return everything


def _chosen(option: str, given: Sequence[str], known: Collection[str]) -> list[str]:
    names = [name for listed in given for name in listed.split(",")]
    if not set(names) <= set(known):
        raise click.UsageError(f"{option} takes some of {','.join(known)}")
    return list(dict.fromkeys(names))


@click.command()
@click.option("--peers", is_flag=True, help="Install and add nginx, SMG and LiteLLM.")
@click.option("--subjects", metavar="A,B", multiple=True, help=f"Some of {','.join(SUBJECTS)}.")
@click.option("--only", metavar="A,B", multiple=True, help=f"Some of {','.join(SECTIONS)}.")
@click.option("--rounds", type=click.IntRange(1), help="Samples of each figure.  [default: 5]")
@click.option("--quick", is_flag=True, help="One short round, to see that everything works.")
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="Have the gateway render this in place of the model's own template.",
)
@click.option("--json", "samples", type=_FILE, help="Write every sample here.")
@click.option("--chart", type=_FILE, help="Write an SVG of CPU per request and per token here.")
@click.option(
    "--profile",
    type=_FILE,
    help="Record the gateway with py-spy: a flame graph (.svg), speedscope (.json) or folded "
    "stacks. Best with --subjects gateway --only requests, or streams.",
)
def main(
    peers: bool,
    subjects: tuple[str, ...],
    only: tuple[str, ...],
    rounds: int | None,
    quick: bool,
    chat_template: str | None,
    samples: Path | None,
    chart: Path | None,
    profile: Path | None,
) -> None:
    """Measure the gateway beside other proxies, which only pass chat through.

    A wrong answer fails the run. A missed budget is only reported.
    """
    usual = list(SUBJECTS) if peers else ["gateway", "relay"]
    names = _chosen("--subjects", subjects, SUBJECTS) or usual
    asked = _chosen("--only", only, SECTIONS)
    if "gateway" not in names and (profile or set(asked) & set(GATEWAY_ONLY)):
        raise click.UsageError(f"--profile, {', '.join(GATEWAY_ONLY)} need the subject gateway")
    sections = asked or [one for one in SECTIONS if "gateway" in names or one not in GATEWAY_ONLY]
    if chart and not {"requests", "streams"} <= set(sections):
        raise click.UsageError("--chart needs the sections requests and streams")
    rounds = rounds or (1 if quick else 5)
    method = f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}"
    method = ", ".join([method, *(PINS[name] for name in names if name in PINS)])
    print(f"{method}. Rounds: {rounds}. Figures are medians (least to most).\n", flush=True)
    figures = run(_measure(names, sections, rounds, 0.1 if quick else 1, chat_template, profile))
    report.print_budgets(figures)
    if samples:
        samples.write_text(json.dumps({"method": method, "figures": figures}, indent=1) + "\n")
    if chart:
        chart.write_text(report.chart(figures), encoding="utf-8")


if __name__ == "__main__":
    main()
