"""What the steps of the vector path hand to each other."""

from msgspec import Struct

from gateway.access.limits import Tab
from gateway.config.settings import Settings
from gateway.core.caller import Caller
from gateway.core.vectors import Batch
from gateway.pipeline.job import ServedModel
from gateway.resources.memory import Holding
from gateway.telemetry.report import Report


class VectorJob(Struct):
    request: Batch
    caller: Caller
    model: ServedModel
    settings: Settings
    report: Report
    holding: Holding
    tab: Tab | None  # for a key with a limit on tokens
