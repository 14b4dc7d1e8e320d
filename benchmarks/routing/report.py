"""The tables, and the targets that the gateway is held to."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.routing.plan import FOUR, ONE, Round, figures
from benchmarks.routing.subjects import LEAST_CONNECTIONS, OURS, ROUND_ROBIN, SMG
from benchmarks.tables import print_table

Results = dict[str, dict[str, list[Round]]]  # of one workload, by layout and subject

_CACHE_DECIDES = ("shared", "agents")


class Target(NamedTuple):
    name: str
    ratio: float
    limit: float
    is_floor: bool = False

    @property
    def met(self) -> bool:
        return self.ratio >= self.limit if self.is_floor else self.ratio <= self.limit


def targets(workload: str, results: Results) -> Iterator[Target]:
    """Those that can be judged from the subjects and layouts that ran."""
    for layout, subjects in results.items():
        peers = {name: figures(*rounds).p90 for name, rounds in subjects.items()}
        ours = peers.pop(OURS, None)
        rivals = [("the best peer", tuple(peers), 1.05)]
        if workload in _CACHE_DECIDES:
            rivals = [("nginx's best", (ROUND_ROBIN, LEAST_CONNECTIONS), 0.5), ("SMG", (SMG,), 1)]
        for rival, names, limit in rivals:
            if ours and (theirs := [peers[name] for name in names if name in peers]):
                yield Target(f"{layout}: p90 to {rival}", ours / min(theirs), limit)
    layouts = [layout for layout in (ONE, FOUR) if OURS in results.get(layout, {})]
    hits = [figures(*results[layout][OURS]).hits for layout in layouts]
    if len(hits) == 2 and hits[0] >= 1:  # with nothing shared there is nothing to keep
        yield Target("Cache hits of 4 gateways to those of 1", hits[1] / hits[0], 0.9, True)


def print_figures(title: str, results: Results) -> None:
    head = ["Layout", "Subject", "Requests", "Failed", "p50, ms", "p90, ms", "p99, ms", "Hits, %"]
    rows = [
        [
            *(layout, name, *(f"{figure:,.0f}" for figure in figures(*rounds))),
            " ".join(f"{figures(one).p90:.0f}" for one in rounds),
        ]
        for layout, subjects in results.items()
        for name, rounds in subjects.items()
    ]
    print_table(title, [*head, "p90 of each round"], rows)


def print_targets(everything: dict[str, Results]) -> None:
    rows = [
        [
            *(workload, one.name, f"{one.ratio:.3f}"),
            f"at {'least' if one.is_floor else 'most'} {one.limit}",
            "met" if one.met else "MISSED",
        ]
        for workload, results in everything.items()
        for one in targets(workload, results)
    ]
    print_table("Targets", ["Workload", "Ratio", "Measured", "Target", "Verdict"], rows)
