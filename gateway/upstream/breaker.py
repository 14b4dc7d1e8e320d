"""What keeps failures from adding load: a breaker for each replica, and a budget of retries."""

from time import monotonic

FAILURES_TO_OPEN = 3
OPEN_SECONDS = 3.0


class Breaker:
    """Keeps requests away from a replica that passes its health checks and still fails them."""

    def __init__(self) -> None:
        self._failures = 0
        self._open_until = 0.0
        self.successes = 0

    @property
    def closed(self) -> bool:
        """True also when it has been open long enough for one trial."""
        return self._failures < FAILURES_TO_OPEN or monotonic() >= self._open_until

    def chosen(self) -> None:
        if self._failures >= FAILURES_TO_OPEN:  # this request is the trial; others keep away
            self._open_until = monotonic() + OPEN_SECONDS

    def succeeded(self) -> None:
        self._failures = 0
        self.successes += 1

    def failed(self) -> None:
        self._failures += 1
        self._open_until = monotonic() + OPEN_SECONDS

    def excuse(self) -> None:
        """Takes back one failure, which has proved to be the request's own."""
        self._failures = max(0, self._failures - 1)

    def trip(self) -> None:
        self._failures = FAILURES_TO_OPEN
        self.failed()


class RetryBudget:
    """Lets retries add a fifth to the load on struggling backends, after a first burst."""

    BURST = 20.0
    PER_CALL = 0.2

    def __init__(self) -> None:
        self._balance = self.BURST

    def earn(self) -> None:
        self._balance = min(self.BURST, self._balance + self.PER_CALL)

    def spend(self) -> bool:
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
