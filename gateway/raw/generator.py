"""One model on raw backends: its replicas, and what is known of it once one has answered.

That is a profile if it generates, and its vectors if it embeds or reranks.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import NoReturn

from gateway.config.settings import ModelOptions
from gateway.core.caller import Caller
from gateway.core.errors import BackendFault, GatewayError, SetupError, not_ready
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
from gateway.upstream.dialects.base import Dialect, Facts, notices
from gateway.upstream.faults import OutOfFiles, Refused
from gateway.upstream.fitting import in_common
from gateway.upstream.pool import Pool
from gateway.upstream.replica import MALFORMED, Replica, identify
from gateway.upstream.retries import Backends
from gateway.upstream.sending import CallStage
from gateway.upstream.vectors.base import GENERATES
from gateway.upstream.vectors.calling import BackendVectors
from gateway.upstream.vectors.survey import survey, vector_dialect

log = logging.getLogger("gateway")


class RawGenerator:
    def __init__(
        self, options: ModelOptions, previous: Generator | None, send: CallStage, metrics: Metrics
    ) -> None:
        """Reads the files that the settings name, so that a wrong one stops start-up."""
        self.options = options
        self.pool: Pool = Pool(options)
        self.profile: Profile | None = None
        self.vectors: BackendVectors | None = None
        self._awaited: Loading | None = None  # files that the profile still lacks
        if isinstance(previous, RawGenerator) and previous.pool.suits(options):
            self.pool = previous.pool
            # So the model stays ready even while its backends are away.
            self.profile = previous.profile and carried_over(previous.profile, options)
            if self.profile or not previous.profile:
                self.vectors = previous.vectors and previous.vectors.carried_over(options)
            self._awaited = previous._awaited
        self._took_over = self._backends is not None
        self._was_refused = False  # a request wanted what the model was not found to do
        self._send = send
        self._metrics = metrics
        self._kinds: list[Facts] = []  # of the replicas that the profile was built for
        self._problem = ""
        self._notices: set[str] = set()
        self._loading: Loading | None = None
        if options.tokenizer:
            self._loading = _named_files(options.tokenizer, previous)
        # A bare name may be one of the templates that the backend's model id will lead to.
        files = self._loading and self._loading.files
        if files or not (options.chat_template or "").isidentifier():
            choose_template(options, files or ModelFiles(), {}, None, "")

    @property
    def _backends(self) -> Backends | None:
        known = self.profile or self.vectors
        return known.backends if known else None

    @property
    def name(self) -> str:
        known = self.profile or self.vectors
        return known.backends.model_name if known else self.options.name or ""

    @property
    def tasks(self) -> frozenset[Task]:
        return self.vectors.abilities.tasks if self.vectors else GENERATES

    @property
    def is_ready(self) -> bool:
        """An outage does not change this, but replicas that have all become another model do."""
        pool, backends = self.pool, self._backends
        if backends is None:
            return False
        identity = backends.identity
        return any(one.identity == identity for one in pool.replicas) or not pool.has_healthy

    @property
    def is_connecting(self) -> bool:
        replicas = self.pool.replicas
        if self._took_over and not all(replica.checked for replica in replicas):
            return True  # the next settings may keep only the replicas that these have added
        away = replicas and all(replica.checked and replica.problem for replica in replicas)
        return not (self._backends or away)

    @property
    def places(self) -> int | None:
        return self.pool.places

    def ready(self) -> Profile:
        if self.profile is None:
            raise self._refusal("generate")
        return self.profile

    def vectorizer(self, task: Task) -> BackendVectors:
        if self.vectors is None or task not in self.tasks:
            raise self._refusal(task)
        return self.vectors

    def _refusal(self, task: Task) -> GatewayError:
        if self._backends is None:
            return self._not_ready()
        self._was_refused = True
        advice = self.vectors.dialect.advice.get(task, "") if self.vectors else ""
        return not_served(task, self.tasks, advice)

    def _not_ready(self) -> BackendFault:
        fault = not_ready()
        if self._loading and self._loading.is_away:
            return _no_files_yet(self._loading)
        for replica in self.pool.replicas:
            if isinstance(replica.failed_check, Refused | OutOfFiles):
                fault.message = replica.failed_check.message
            fault.detail = fault.detail or replica.problem or ""
        return fault

    def prepare(self, request: Request, caller: Caller, meter: UsageMeter) -> RawGeneration:
        profile, loading = self.ready(), self._awaited
        if loading and profile.template is None:
            templated = request.may_template and self.options.template_inputs
            if templated or isinstance(request.input, Chat):
                raise _no_files_yet(loading)
        return RawGeneration(prepare(request, caller, profile), meter)

    def close(self, successor: Generator | None = None) -> None:
        if not (isinstance(successor, RawGenerator) and successor.pool is self.pool):
            self.pool.close()

    async def watch(self, found: Callable[[], None]) -> NoReturn:
        checked = asyncio.Event()
        self.pool.configure(self.options)
        for replica in self.pool.replicas:  # what an earlier watch found may be long past
            replica.checked = False
        self._publish_health()  # a DNS name that never resolves leads to no check
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.pool.watch(checked.set))
            while True:
                await checked.wait()
                checked.clear()
                before, old_name = self.profile or self.vectors, self.name
                await self._refresh()
                if self.name != old_name:
                    self._metrics.withdraw_replicas(old_name)
                if (now := self.profile or self.vectors) and now is not before:
                    self._metrics.announce_model(self.name)
                    if not before or before.fingerprint != now.fingerprint:
                        found()
                self._publish_health()

    def _publish_health(self) -> None:
        # Until its name is known the model has the empty label, which alerts must see too.
        healthy = sum(replica.available for replica in self.pool.serving())
        self._metrics.count_replicas(self.name, healthy, len(self.pool.replicas) - healthy)
        self._metrics.count_places(self.name, self.places)

    async def _refresh(self) -> None:
        leader = self.pool.leader()
        if leader is None:
            return
        self._warn(leader)
        kinds = _kinds(self._peers(leader))
        same = len(kinds) == len(self._kinds) and all(kind in self._kinds for kind in kinds)
        known = same and leader.identity == self.pool.identity
        if self._loading and self._loading.has_news():
            self._kinds, known = [], False
        self.pool.settled = known and not (self._loading and self._loading.is_pending)
        try:
            if not known or await self._has_other_tasks(leader):
                await self.discover(leader)
        except (BackendFault, SetupError, *MALFORMED) as error:
            if str(error) != self._problem:
                log.warning("Cannot use the model at %s yet: %s", leader.endpoint.url, error)
            self._problem = str(error)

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

    def _warn(self, leader: Replica) -> None:
        """Each notice once, for as long as it applies to some replica."""
        urls = {
            line: replica.endpoint.url
            for replica in reversed(self.pool.replicas)
            if replica.dialect and replica.identity == leader.identity
            for line in notices(replica.dialect)
        }
        for line, url in urls.items():
            if line not in self._notices:
                log.warning("%s: %s", url, line)
        self._notices = set(urls)

    async def discover(self, replica: Replica) -> Profile | None:
        """None for a model that does not generate."""
        assert replica.dialect is not None
        identity, peers = replica.identity, self._peers(replica)
        dialect = in_common(replica.dialect, peers)
        name = self.options.name or dialect.facts.model_id
        backends = Backends(
            self.pool, identify(dialect), name, self.options, self._send, self._metrics
        )
        for_vectors = vector_dialect(dialect)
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
        return profile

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
