"""One model on OpenAI-compatible servers."""

from gateway.config.settings import ModelOptions
from gateway.core.caller import Caller
from gateway.core.generator import Generator
from gateway.core.request import Request
from gateway.core.usage import UsageMeter
from gateway.core.vectors import Task
from gateway.hosted.generation import HostedGeneration
from gateway.hosted.model import HostedModel, hosted_model
from gateway.telemetry.metrics import Metrics
from gateway.upstream.dialects.base import Facts
from gateway.upstream.pooled import PooledGenerator
from gateway.upstream.replica import Replica
from gateway.upstream.sending import CallStage
from gateway.upstream.vectors.base import ALL_TASKS, Abilities
from gateway.upstream.vectors.calling import BackendVectors
from gateway.upstream.vectors.hosted import HostedVectors


class HostedGenerator(PooledGenerator):
    def __init__(
        self, options: ModelOptions, previous: Generator | None, send: CallStage, metrics: Metrics
    ) -> None:
        super().__init__(options, previous, send, metrics)
        self._model: HostedModel | None = None
        self._vectors: BackendVectors | None = None
        self._facts: Facts | None = None
        if serving := self.pool.serving():  # so it stays ready even while its servers are away
            self._learn(serving[0])
            self._took_over = True

    @property
    def found(self) -> HostedModel | None:
        return self._model

    def prepare(self, request: Request, caller: Caller, meter: UsageMeter) -> HostedGeneration:
        if self._model is None:
            raise self._not_ready()
        return HostedGeneration(request, caller, meter, self._model)

    def vectorizer(self, task: Task) -> BackendVectors:
        if self._vectors is None:
            raise self._not_ready()
        return self._vectors

    async def _is_outdated(self, leader: Replica) -> bool:
        assert leader.dialect is not None
        self.pool.settled = leader.dialect.facts == self._facts
        return not self.pool.settled

    async def discover(self, replica: Replica) -> None:
        self._learn(replica)
        self.pool.identity = replica.identity
        self.pool.count_places()

    def _learn(self, replica: Replica) -> None:
        assert replica.dialect is not None
        backends = self._backends_like(replica)
        facts = self._facts = replica.dialect.facts
        self._model = hosted_model(backends, facts)
        # Trying a route may cost money, so the server is left to refuse what it does not do.
        self._vectors = BackendVectors(backends, HostedVectors(facts), Abilities(ALL_TASKS))
