"""What happened to one request. Its headers, metrics, log line and span are made from this."""

from msgspec import Struct, field

from gateway.core.calls import Calls
from gateway.core.errors import BackendFault, GatewayError
from gateway.core.request import Sampling
from gateway.core.usage import Usage, UsageMeter


class Report(Struct):
    """It holds no prompt text and no key."""

    request_id: str
    method: str
    route: str
    started: float
    status: int = 0
    model: str = ""
    fell_back: bool = False  # `model` is then the fallback
    caller: str | None = None
    cache: str | None = None
    ignored: tuple[str, ...] = ()
    adjusted: tuple[str, ...] = ()  # fields whose values the gateway changed, as `name=value`
    user: str | None = None  # the request's own name for its end user
    queued: float = 0  # seconds that it waited for the model's queue and places
    sampling: Sampling | None = None  # the values in force, once a model is chosen
    meter: UsageMeter | None = None  # of the answer that the request reads, which may be shared
    usage: Usage = field(default_factory=Usage)  # the meter's total, once that answer has ended
    calls: Calls = field(default_factory=Calls)
    first_token: float | None = None
    error: str | None = None
    detail: str | None = None

    def read_meter(self) -> None:
        """Only the first call counts, since a shared meter may run on."""
        if self.meter is not None:
            self.usage, self.meter = self.meter.total(), None

    def note_error(self, error: GatewayError) -> None:
        self.error = error.code
        self.detail = error.detail or None if isinstance(error, BackendFault) else None
