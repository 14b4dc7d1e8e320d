"""Every setting, once. The flags, the variables and the settings page are generated from here."""

from hashlib import sha256
from typing import Annotated, Any, Literal, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from gateway.config.values import (
    AnyNumber,
    Backends,
    CachePolicy,
    Count,
    DialectName,
    FamilyName,
    Host,
    Listed,
    LocalModel,
    PemFile,
    Redis,
    Seconds,
    Secret,
    Sha256,
    Text,
    Weights,
)

MIB = 1024 * 1024


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any, info: ValidationInfo) -> Any:
        enumerated = get_origin(cls.model_fields[info.field_name or ""].annotation) is Literal
        return value.strip().lower() if enumerated and isinstance(value, str) else value


class Defaults(Section):
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    max_tokens: Count | None = None


class ModelOptions(Section):
    """Set at the top level for every model, or under `models` for one."""

    backends: Backends = []
    """URL of a backend; repeat it for replicas. `dns+http://name:port` makes a replica of every
    address that the name resolves to."""
    name: Text | None = None
    """The model's name in replies and `/v1/models`. By default, what the backend calls it."""
    aliases: Annotated[list[Text], Listed] = []
    """Another name that reaches the model."""
    dialect: DialectName | None = None
    """The backend's engine, when it should not be detected. `openai` is for any server that has
    only a chat route, and is never detected."""
    backend_token: Secret | None = Field(default=None, repr=False)
    """Bearer token sent to the backends."""
    backend_ca: PemFile | None = None
    """File with the certificates of the authorities that sign the backends', in place of the
    system's."""
    backend_cert: PemFile | None = None
    """File with the client certificate that the gateway shows to the backends."""
    backend_key: PemFile | None = None
    """File with that certificate's private key, unless `backend_cert` holds it too."""
    backend_proxy: Secret | None = Field(default=None, repr=False)
    """URL of an HTTP proxy through which the backends are reached."""
    backend_model: Text | None = None
    """Which model to use on a backend that serves several."""
    tokenizer: Text | None = None
    """Hub repository or folder with the template and tokenizer, when the backend's model id does
    not lead to them."""
    chat_template: Text | None = None
    """Overrides the model's template: a file, the name of one of its templates, or Jinja text."""
    family: FamilyName | None = None
    """How the model writes tool calls and reasoning, when its template does not show it."""
    end_markers: Annotated[list[Text], Listed] = []
    """Text that ends an answer, in addition to the model's own end tokens."""
    context_length: Count | None = None
    """Most tokens of prompt plus answer. Set it if the backend reports no limit, or too high a
    one."""
    defaults: Defaults = Defaults()
    """Values for requests that leave them out. It may have `temperature`, `top_p`, `top_k`,
    `min_p`, `repetition_penalty`, `frequency_penalty`, `presence_penalty` and `max_tokens`."""
    clamp_max_tokens: bool = True
    """Lower a chat's token limit to the room left, if the limit is above half the context and at
    least 1,024 tokens are left. When false, a limit that does not fit is always refused."""
    describe_format: bool = True
    """Show a chat's `json_schema` format to the model, if it has descriptions and fits the
    context."""
    on_unknown_tool: Literal["error", "pass"] = "error"
    """Whether a well-formed call of a tool that was not offered is a 422, or goes to the caller."""
    on_empty: Literal["error", "allow"] = "error"
    """Whether an empty answer is a 422 or a 200."""
    nan_check: bool = True
    """Ask the backend for logprobs on every call, since only they reveal NaN. When false, they are
    asked for only if the caller wants them."""
    template_inputs: bool = False
    """Wrap `inputs` on TGI's routes as a user turn."""
    cache: CachePolicy = "all"
    """Which answers to cache: every valid one, only greedy and seeded ones, or none."""
    cache_ttl: Seconds = 3600
    """Seconds that an answer stays cached."""
    cache_version: Text | None = None
    """Any text. Answers that were cached under another are misses, so change it with the
    weights."""
    connect_timeout: Seconds = 5
    """Seconds to wait for a connection to a backend."""
    first_token_timeout: Seconds = 120
    """Seconds to wait for the first token of a streamed backend call."""
    idle_timeout: Seconds = 60
    """Seconds to wait for each further token."""
    total_timeout: Seconds = 900
    """Seconds that one choice may take in all, retries included."""
    retries: int = Field(default=2, ge=0)
    """How many times a failed backend call is tried again."""
    failover: bool = True
    """Continue an answer on another replica when its own fails midway."""
    fallback: Text | None = None
    """The model that answers when this one's backends fail, or its queue is full."""
    health_interval: Seconds = 2
    """Seconds between checks of each replica, and between DNS look-ups."""
    health_timeout: Seconds = 5
    """Seconds that a replica has to answer a check."""
    scale_to_zero: bool | None = None
    """Stop checking a backend while it is unused, so that it can sleep, and let requests wait for
    it to wake. By default, only for Hugging Face Inference Endpoints."""
    wake_timeout: Seconds = 600
    """Seconds that a request waits for such a backend to wake."""
    replica_concurrency: Count | None = None
    """Backend calls that one process runs on each replica at once. Others wait their turn in the
    gateway. By default, what the engine reports, or else no limit."""
    share_prefix_cache: bool = False
    """Let all keys share the engine's prefix cache. One key can then tell from its timing what
    another has sent."""
    max_in_flight: Count = 4096
    """Requests that one process runs on the model at once."""
    max_queue: int = Field(default=1024, ge=0)
    """Requests that may wait once `max_in_flight` is reached. Any more go to the fallback, or get
    a 429."""
    queue_timeout: Seconds = 5
    """Seconds that a request may wait in that queue before it goes to the fallback, or gets a 429.
    Keep it below `heartbeat`, because after that a stream has already sent the status 200."""
    parallel_choices: Count = 16
    """Choices of one request, or batches of its inputs, that run at once."""


class ModelEntry(ModelOptions):
    local: LocalModel = None
    """In place of backends, a model to run in a child process, as for the top-level `local`."""
    split: Weights | None = None
    """In place of backends, other models and their weights, such as `{v1: 95, v2: 5}`. Each
    conversation stays with one of them. A split may also have `aliases` and a `fallback`."""


class Key(Section):
    name: Text
    """The caller's name in logs. Its cache entries and its limits belong to this name."""
    key: AnyNumber[Secret] = Field(default=[], repr=False)
    """The key itself, or a list of them while it is rotated."""
    key_sha256: AnyNumber[Sha256] = Field(default=[], repr=False)
    """In place of `key`, its SHA-256 in hex, or a list of them."""
    key_file: Text | None = None
    """In place of `key`, a file with one on each line. A change to it reloads the settings."""
    admin: bool = False
    """Whether it may read `/status`."""
    models: Annotated[list[Text], Listed] | None = None
    """The models that it may use. By default, all."""
    requests_per_minute: Count | None = None
    """Limit on requests, shared by all gateways on one Redis."""
    tokens_per_minute: Count | None = None
    """Limit on prompt plus answer tokens, shared by all gateways on one Redis."""
    compile_seconds_per_minute: Count | None = 20
    """Limit on the time for which its new formats may stall TGI, while other keys use the model."""
    priority: int = 0
    """When calls wait for a model, those of the highest priority go first."""
    max_in_flight: Count | None = None
    """Requests that one process runs for this key at once. Any more queue, as for a model."""

    @model_validator(mode="after")
    def _one_kind_of_secret(self) -> "Key":
        if sum(map(bool, (self.key, self.key_sha256, self.key_file))) != 1:
            raise ValueError("give either key or key_sha256, or else key_file")
        return self

    @property
    def digests(self) -> set[bytes]:
        """The SHA-256 of each of its secrets."""
        plain = {sha256(secret.encode()).digest() for secret in self.key}
        return plain | set(map(bytes.fromhex, self.key_sha256))


class Settings(ModelOptions):
    host: Host = "127.0.0.1"
    """Address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """Port to listen on; 0 picks a free one."""
    tls_cert: PemFile | None = None
    """PEM file with the certificate and its chain. With it, the port serves only HTTPS."""
    tls_key: PemFile | None = None
    """PEM file with that certificate's private key, unless `tls_cert` holds it too."""
    workers: Count = 1
    """Processes that serve requests."""
    local: LocalModel = None
    """Run a model in a child process: a GGUF file, a folder or a Hub repository. As a bare flag
    or `true`, a small default model."""
    models: list[ModelEntry] = []
    """Several models, each with a `name`, and either a `split` or any of the model settings."""
    api_keys: Annotated[list[Secret], Listed] = Field(default=[], repr=False)
    """A key that callers must send, as a bearer token or in `x-api-key`."""
    keys: list[Key] = []
    """Keys with names, allowed models and rate limits."""
    cors_origins: Annotated[list[Text], Listed] = []
    """An origin that browsers may call from, or `*`."""
    redis: Redis = Field(default=None, repr=False)
    """Redis URL for the cache and rate limits. Without it they stay in memory."""
    redis_timeout: Seconds = 0.25
    """Seconds to wait for Redis before going on without it."""
    cache_memory_bytes: Count = 16 * MIB
    """Size of each process's cache when there is no Redis."""
    cache_entry_bytes: Count = 4 * MIB
    """Largest answer that is cached, or that an identical request may still join."""
    log_format: Literal["plain", "json"] = "plain"
    """Form of the log lines."""
    playground: bool | None = None
    """Serve a chat page that explains each answer at `/playground`. By default, only with
    `local`."""
    tracing: bool = False
    """Export OpenTelemetry spans as the `OTEL_*` variables say. Needs the extra `otel`."""
    heartbeat: Seconds = 10
    """Seconds of silence after which a stream sends a comment to keep its connection open. That
    also sends the status 200, if no text has come yet."""
    upload_timeout: Seconds = 30
    """Seconds that a client has to send its headers. It has as long again for its body."""
    drain_delay: float = Field(default=0, ge=0)
    """Seconds after SIGTERM in which new requests are still served, while `/readyz` fails."""
    drain_timeout: Seconds = 25
    """Seconds that running requests have to finish, after `drain_delay`."""
    max_memory_bytes: Count = 512 * MIB
    """Most that one process holds for all requests together: uploads, prompts, grammars and unsent
    replies. One key may hold two thirds of it."""
    max_body_bytes: Count = 16 * MIB
    """Largest request body."""
    max_json_depth: int = Field(default=128, ge=8, le=250)
    """Deepest nesting in a request body."""
    max_json_items: Count = 200_000
    """Most strings, lists and objects in a request body. A plain chat message counts as five. A
    body may hold ten times this many token ids."""
    max_n: Count = 128
    """Largest `n`."""
    max_choices: Count = 2048
    """Most choices in one request (prompts times `n`), and most inputs to embed or rerank."""
    max_stops: Count = 64
    """Most stop sequences in one request."""
    max_stop_length: Count = 1024
    """Longest stop sequence, in characters."""

    @field_validator("models", mode="before")
    @classmethod
    def _models_by_name(cls, models: Any) -> Any:
        if isinstance(models, dict) and all(isinstance(one, dict) for one in models.values()):
            return [{"name": name, **options} for name, options in models.items()]
        return models

    @property
    def serves_playground(self) -> bool:
        return bool(self.local) if self.playground is None else self.playground

    @property
    def has_keys(self) -> bool:
        return bool(self.keys or self.api_keys)

    def served_models(self) -> list[ModelOptions]:
        """The options of each model with backends: its own, and else the top-level ones."""
        shared = {name: getattr(self, name) for name in ModelOptions.model_fields}
        if not self.models:
            return [ModelOptions.model_construct(**shared)]
        shared |= {"name": None, "aliases": [], "fallback": None}
        return [
            ModelOptions.model_construct(
                **shared
                | {name: getattr(model, name) for name in model.model_fields_set & {*shared}}
            )
            for model in self.models
            if not model.split
        ]
