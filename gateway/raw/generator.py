"""One model on raw backends: its replicas, and what is known of it once one has answered.

That is a profile if it generates, and its vectors if it embeds or reranks.
"""

from collections.abc import Sequence

from gateway.config.settings import ModelOptions
from gateway.core.caller import Caller
from gateway.core.errors import BackendFault, GatewayError, SetupError
from gateway.core.generator import Generator
from gateway.core.request import Chat, Request
from gateway.core.usage import UsageMeter
from gateway.core.vectors import Task, not_served
from gateway.raw.generation import RawGeneration
from gateway.raw.model.files import ModelFiles
from gateway.raw.model.loading import Loading
from gateway.raw.model.profile import Profile, build_profile, carried_over, choose_template
from gateway.raw.prepared import prepare
from gateway.resources.errands import Errand
from gateway.telemetry.metrics import Metrics
from gateway.upstream.dialects.base import Dialect, Facts
from gateway.upstream.fitting import in_common
from gateway.upstream.pooled import PooledGenerator
from gateway.upstream.replica import Replica
from gateway.upstream.sending import CallStage
from gateway.upstream.vectors.base import GENERATES
from gateway.upstream.vectors.calling import BackendVectors
from gateway.upstream.vectors.survey import survey, vector_dialect


class RawGenerator(PooledGenerator):
    def __init__(
        self, options: ModelOptions, previous: Generator | None, send: CallStage, metrics: Metrics
    ) -> None:
        """Reads the files that the settings name, so that a wrong one stops start-up."""
        super().__init__(options, previous, send, metrics)
        self.profile: Profile | None = None
        self.vectors: BackendVectors | None = None
        self._awaited: Loading | None = None  # files that the profile still lacks
        if isinstance(previous, RawGenerator) and previous.pool is self.pool:
            # So the model stays ready even while its backends are away.
            self.profile = previous.profile and carried_over(previous.profile, options)
            if self.profile or not previous.profile:
                self.vectors = previous.vectors and previous.vectors.carried_over(options)
            self._awaited = previous._awaited
        self._took_over = self.found is not None
        self._was_refused = False  # a request wanted what the model was not found to do
        self._kinds: list[Facts] = []  # of the replicas that the profile was built for
        self._loading: Loading | None = None
        if options.tokenizer:
            self._loading = _named_files(options.tokenizer, previous)
        # A bare name may be one of the templates that the backend's model id will lead to.
        files = self._loading and self._loading.files
        if files or not (options.chat_template or "").isidentifier():
            choose_template(options, files or ModelFiles(), {}, None, "")

    @property
    def found(self) -> Profile | BackendVectors | None:
        return self.profile or self.vectors

    @property
    def tasks(self) -> frozenset[Task]:
        return self.vectors.abilities.tasks if self.vectors else GENERATES

    def ready(self) -> Profile:
        if self.profile is None:
            raise self._refusal("generate")
        return self.profile

    def vectorizer(self, task: Task) -> BackendVectors:
        if self.vectors is None or task not in self.tasks:
            raise self._refusal(task)
        return self.vectors

    def _refusal(self, task: Task) -> GatewayError:
        if self.found is None:
            return self._not_ready()
        self._was_refused = True
        advice = self.vectors.dialect.advice.get(task, "") if self.vectors else ""
        return not_served(task, self.tasks, advice)

    def _not_ready(self) -> BackendFault:
        if self._loading and self._loading.is_away:
            return _no_files_yet(self._loading)
        return super()._not_ready()

    def prepare(self, request: Request, caller: Caller, meter: UsageMeter) -> RawGeneration:
        profile, loading = self.ready(), self._awaited
        if loading and profile.template is None:
            templated = request.may_template and self.options.template_inputs
            if templated or isinstance(request.input, Chat):
                raise _no_files_yet(loading)
        return RawGeneration(prepare(request, caller, profile), meter)

    async def _is_outdated(self, leader: Replica) -> bool:
        kinds = _kinds(self._peers(leader))
        same = len(kinds) == len(self._kinds) and all(kind in self._kinds for kind in kinds)
        known = same and leader.identity == self.pool.identity
        if self._loading and self._loading.has_news():
            self._kinds, known = [], False
        self.pool.settled = known and not (self._loading and self._loading.is_pending)
        return not known or await self._has_other_tasks(leader)

    async def _has_other_tasks(self, leader: Replica) -> bool:
        """A server that is restarted with other flags may pass its checks as the same one."""
        vectors = self.vectors
        lacks_sample = vectors and "embed" in self.tasks and vectors.is_used and not vectors.sample
        if not (vectors and (self._was_refused or lacks_sample)):
            return False
        self._was_refused = vectors.is_used = False
        found = await survey(leader, vectors.dialect)
        return found.tasks != self.tasks or bool(found.sample and not vectors.sample)

    def _peers(self, leader: Replica) -> list[Dialect]:
        return [one.dialect for one in self.pool.healthy(leader.identity) if one.dialect]

    async def discover(self, replica: Replica) -> None:
        assert replica.dialect is not None
        identity, peers = replica.identity, self._peers(replica)
        dialect = in_common(replica.dialect, peers)
        backends, for_vectors = self._backends_like(replica), vector_dialect(dialect)
        abilities = await survey(replica, for_vectors)
        generates, files, profile = "generate" in abilities.tasks, ModelFiles(), None
        if generates or not dialect.can.checks_ids:
            files, origin = await self._load_files(dialect.facts)
        if generates:
            profile = await build_profile(backends, dialect, replica.ask, files, origin)
        size = files.vocabulary.size if files.vocabulary else None
        self.vectors = (
            BackendVectors(backends, for_vectors, abilities, size) if for_vectors else None
        )
        self.profile, self._kinds, self.pool.identity = profile, _kinds(peers), identity
        self.pool.count_places()
        self._awaited = self._loading if self._loading and self._loading.is_away else None

    async def _load_files(self, facts: Facts) -> tuple[ModelFiles, str]:
        loading, wanted = self._loading, (facts.repository, facts.repository_revision)
        if loading and self.options.tokenizer:
            if loading.files is None:
                raise SetupError(f"tokenizer: {loading.problem}")
        elif not facts.repository:
            self._loading = None
            return ModelFiles(), "the backend names no tokenizer files"
        elif not (loading and loading.was_delayed and (loading.source, loading.revision) == wanted):
            loading = Loading(facts.repository, facts.repository_revision)
            errand = Errand(loading.load)
            await errand.wait(None)
            errand.result()
            self._loading = loading
        if loading.files is None:
            return ModelFiles(), str(loading.problem)
        return loading.files, loading.source


def _named_files(source: str, previous: Generator | None) -> Loading:
    """A Hub that is away delays the model, not start-up. But no working model is given up."""
    loading = Loading(source)
    loading.load()
    may_wait = loading.is_away and not (previous and previous.is_ready)
    if loading.files is None and not may_wait:
        raise SetupError(f"tokenizer: {loading.problem}")
    return loading


def _no_files_yet(loading: Loading) -> BackendFault:
    message = (
        "The model's template and tokenizer have not come from the Hugging Face Hub yet. Try "
        "again, or start the gateway with --tokenizer and a folder."
    )
    return BackendFault("backend_unavailable", message, str(loading.problem), retry_after=5)


def _kinds(dialects: Sequence[Dialect]) -> list[Facts]:
    """Each way in which the replicas describe themselves, once. Facts cannot be hashed."""
    kinds: list[Facts] = []
    for dialect in dialects:
        if dialect.facts not in kinds:
            kinds.append(dialect.facts)
    return kinds
