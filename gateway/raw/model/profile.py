"""Joins what the backend, the tokenizer files and the settings say of a model."""

import hashlib
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from gateway.config.settings import ModelOptions
from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.raw.images.vision import Vision
from gateway.raw.infill import Infill, checked, find_infill
from gateway.raw.model.files import ModelFiles, read_text
from gateway.raw.model.guard import MARK, ZERO_WIDTH_SPACE, Guard
from gateway.raw.model.recognition import Thinking, find_thinking, syntax_warning
from gateway.raw.model.seams import Seams
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.model.tooling import Tooling
from gateway.raw.model.vocabulary import Vocabulary
from gateway.raw.output.markers import MARKER_SHAPE, Markers
from gateway.upstream.dialects.base import Dialect, Fetch
from gateway.upstream.retries import Backends

log = logging.getLogger("gateway")

# The settings that a profile is built from.
_DESCRIBING = (
    *("name", "tokenizer", "chat_template", "family", "end_markers", "context_length"),
    *("defaults", "on_empty", "template_inputs", "nan_check", "on_unknown_tool"),
)
_PROBE = "Probe: 12 größer"
_THINKING = re.compile("think|analysis", re.IGNORECASE)


@dataclass(frozen=True)
class Tokenizing:
    """How the backend turns a prompt into tokens."""

    vocabulary: Vocabulary | None  # None if the gateway has none that matches the backend's
    remote: bool  # whether the backend has a route that tokenizes
    bos: str  # empty unless the model wants one before every prompt
    backend_adds_bos: bool
    added: int  # how many tokens the backend puts around a text prompt

    @property
    def possible(self) -> bool:
        return self.remote or self.vocabulary is not None


@dataclass
class WordMarks:
    at_the_start: bool | None = None  # the tokenizer adds a space there; None until that matters


@dataclass(frozen=True)
class Profile:
    """All that is known of a model. A new one is built when its backends change."""

    name: str
    backends: Backends
    dialect: Dialect
    fingerprint: str  # a hash of all that can change the model's answers, for the cache key
    context: int | None
    max_input: int | None
    template: ChatTemplate | None
    tooling: Tooling | None  # None only if there is no template
    thinks: bool  # its answers are known to open with a thought
    thinking: Thinking | None  # None only if there is no template
    warning: str | None  # for the operator, about the template
    template_source: str  # where it came from, or why there is none
    named_tokens: dict[str, str]
    tokenizing: Tokenizing
    word_marks: WordMarks
    seams: Seams
    sends_ids: bool  # text prompts are tokenized first, and sent to the backend as ids
    markers: Markers  # for raw prompts
    chat_markers: Markers
    extra_ends: tuple[str, ...]  # end markers at which the backend may not stop by itself
    guard: Guard
    assistant_guard: Guard  # leaves think and call markers intact
    triggers: tuple[str, ...]  # prompt text that makes the backend fetch or expect media
    infill: Infill | None  # None if the vocabulary has no fill-in-the-middle markers
    vision: Vision | None  # None if it takes only text, or has no template
    defaults: Json
    encoder_decoder: bool  # such a model cannot continue an answer that is added to its prompt


def carried_over(profile: Profile, options: ModelOptions) -> Profile | None:
    """The same profile under other settings, unless they change what it says."""
    before = profile.backends.options
    if any(getattr(options, name) != getattr(before, name) for name in _DESCRIBING):
        return None
    return replace(profile, backends=replace(profile.backends, options=options))


def for_infill(profile: Profile) -> Profile:
    """The profile for a request with a suffix, where the layout's markers count as its own."""
    infill = checked(profile.infill, profile.tokenizing.vocabulary is not None)
    extra_ends = (*profile.extra_ends, *sorted(infill.ends - profile.markers.ends))
    return replace(profile, markers=infill.markers, guard=infill.guard, extra_ends=extra_ends)


async def build_profile(
    backends: Backends, dialect: Dialect, fetch: Fetch, files: ModelFiles, origin: str
) -> Profile:
    """`origin` says where the files came from, or why there are none."""
    options, facts, can = backends.options, dialect.facts, dialect.can
    reported = {"bos_token": facts.bos, "eos_token": facts.eos}
    named = {name: text for name, text in reported.items() if text} | files.named_tokens
    template, template_source = choose_template(options, files, named, facts.template, origin)
    bos = named.get("bos_token") or await _written_bos(dialect, fetch, template)
    tokenizing = await _probe(dialect, fetch, files, bos)
    spellings = set(files.specials.values())
    if files.vocabulary and not tokenizing.vocabulary:
        log.warning("The tokenizer of %s is not the backend's; only its template is used", origin)
        files = replace(files, vocabulary=None, specials={}, end_ids=())
    if not files.vocabulary:
        files = replace(files, specials=files.specials | await dialect.special_tokens(fetch))
    spellings |= {*files.specials.values(), *named.values()}
    markers = _markers(options, files, named, template, spellings, can.marks_specials)
    with_tools = _tool_template(options, files, named) or template
    tooling = Tooling(with_tools, options.family, template) if with_tools else None
    sees_images = await dialect.sees_images(fetch)
    triggers = () if files.text_only else facts.triggers
    if sees_images and dialect.image_mark:  # whatever the model's tags and files say
        triggers = (dialect.image_mark,)
    # A special token that a message spells out must stay text. So ids are sent only if the gateway
    # or the backend can encode such a spelling as ordinary tokens.
    plainly = tokenizing.vocabulary is not None or (tokenizing.remote and can.tokenizes_plainly)
    sends_ids = can.token_ids and plainly
    breaker = MARK if sends_ids else ZERO_WIDTH_SPACE
    controls = spellings | set(MARKER_SHAPE.findall(" ".join(markers.stripped)))
    context = min(filter(None, (options.context_length, facts.context)), default=None)
    encoder_decoder = await _is_encoder_decoder(dialect, fetch, files, tokenizing)
    defaults = options.defaults.model_dump(exclude_none=True)
    identity = [
        options.name,  # two backends may both call their weights /data/model
        *(dialect.name, facts.model_id, facts.revision, facts.dtype, context),
        *(template and template.source, with_tools and with_tools.source),
        *(sorted(markers.ends), sorted(markers.stripped)),
        *(tokenizing.bos, defaults, options.on_empty, options.template_inputs, options.family),
    ]
    markers = _without_pieces(markers, tooling)
    chat_markers = _chat_markers(markers, tooling)
    # These are added only when they apply, so that other models keep their cache keys.
    identity += ["encoder-decoder"] * encoder_decoder + ["unchecked"] * (not options.nan_check)
    identity += ["unknown-tools"] * (options.on_unknown_tool == "pass")
    added = {*files.specials.values(), *(files.vocabulary.added if files.vocabulary else ())}
    vision = None
    if sees_images and template and with_tools:
        unspelled, parsed = (*controls, *triggers), chat_markers.parsed
        vision = Vision(template, with_tools, named, options.family, unspelled, parsed, added)
    return Profile(
        name=backends.model_name,
        backends=backends,
        dialect=dialect,
        fingerprint=hashlib.sha256(orjson.dumps(identity)).hexdigest(),
        context=context,
        max_input=min(filter(None, (facts.max_input, context and context - 1)), default=None),
        template=template,
        tooling=tooling,
        thinks=bool(options.family or (template and _THINKING.search(template.source))),
        thinking=find_thinking(template, tooling.family) if template and tooling else None,
        warning=syntax_warning(with_tools, tooling) if with_tools and tooling else None,
        template_source=template_source,
        named_tokens=named,
        tokenizing=tokenizing,
        word_marks=WordMarks(),
        seams=Seams(tokenizing.vocabulary),
        sends_ids=sends_ids,
        markers=markers,
        chat_markers=chat_markers,
        extra_ends=tuple(sorted(markers.ends - {facts.eos or named.get("eos_token")})),
        guard=Guard([*controls, *triggers], breaker),
        assistant_guard=Guard([*controls - chat_markers.parsed, *triggers], breaker),
        triggers=triggers,
        infill=find_infill(added, markers, [*controls, *triggers], breaker),
        vision=vision,
        defaults=defaults,
        encoder_decoder=encoder_decoder,
    )


async def _written_bos(dialect: Dialect, fetch: Fetch, template: ChatTemplate | None) -> str:
    """Guesses a BOS that nothing names: the template's first token, if the backend adds it too."""
    prompt = template.attempt(TemplateInput([{"role": "user", "content": "x"}])) if template else ""
    if not (opening := re.match(r"<[^<>\s]+>", prompt)):
        return ""
    ids = await dialect.tokenize(fetch, opening[0]) or []
    return opening[0] if len(ids) > 1 and ids[0] == ids[1] else ""


def _without_pieces(markers: Markers, tooling: Tooling | None) -> Markers:
    """Kimi K3's turn ends with "<|close|>response<|sep|>", but "<|close|>" ends no answer."""
    if not (tooling and (pieces := markers.ends.intersection(tooling.family.pieces))):
        return markers
    return Markers(markers.ends - pieces | tooling.family.ends, markers.stripped, markers.specials)


def _chat_markers(markers: Markers, tooling: Tooling | None) -> Markers:
    families = (tooling.family, tooling.call_family) if tooling else ()
    parsed = {marker for family in families for marker in family.markers}
    ends = markers.ends.union(*[family.ends for family in families])
    return Markers(ends, markers.stripped, markers.specials, parsed)


async def _is_encoder_decoder(
    dialect: Dialect, fetch: Fetch, files: ModelFiles, tokenizing: Tokenizing
) -> bool:
    if files.encoder_decoder or dialect.facts.encoder_decoder:
        return True
    if dialect.can.token_ids or files.vocabulary or not tokenizing.remote:
        return False
    # With no files to tell: an encoder's tokenizer puts an end token after any text.
    one, other = [await dialect.tokenize(fetch, text) for text in ("yes", "no")]
    return bool(one and other and one[-1] == other[-1])


async def _probe(dialect: Dialect, fetch: Fetch, files: ModelFiles, bos: str) -> Tokenizing:
    """Tokenizes one text here and on the backend, to see if they agree and what each adds.

    The text starts with BOS, so a tokenizer that adds one gives the same id twice.
    """
    vocabulary, text = files.vocabulary, bos + _PROBE
    local = vocabulary.encode(text, add_special_tokens=True) if vocabulary else None
    remote = await dialect.tokenize(fetch, text)
    wanted = bool(bos) and (files.adds_bos or (local is not None and local[0] == local[1]))
    if remote and len(remote) > 1:
        backend_adds = bool(bos) and remote[0] == remote[1]
    else:
        remote = None
        backend_adds = wanted if dialect.facts.adds_bos is None else dialect.facts.adds_bos
    added = 0
    if vocabulary and local:
        bare = vocabulary.encode(text)
        if remote is None:
            added = len(local) - len(bare) + backend_adds - (bool(bos) and local[0] == local[1])
        elif bare in (remote[: len(bare)], remote[1 : len(bare) + 1]):
            added = len(remote) - len(bare)
        else:
            vocabulary = None
    uses_bos = wanted or backend_adds
    return Tokenizing(vocabulary, remote is not None, bos if uses_bos else "", backend_adds, added)


def choose_template(
    options: ModelOptions,
    files: ModelFiles,
    named: dict[str, str],
    from_backend: str | None,
    origin: str,
) -> tuple[ChatTemplate | None, str]:
    if override := options.chat_template:
        if "{{" in override or "{%" in override:
            return ChatTemplate(override, named), "the chat_template setting"
        if override in files.templates:
            return ChatTemplate(files.templates[override], named), f"{override!r} of {origin}"
        if Path(override).expanduser().is_file():
            return ChatTemplate(read_text(Path(override).expanduser()), named), override
        known = ", ".join(files.templates) or "none"
        raise SetupError(
            f"chat_template: {override!r} is not a file, Jinja text or one of the model's "
            f"templates ({known})"
        )
    try:
        if "default" in files.templates:
            return ChatTemplate(files.templates["default"], named), origin
        if from_backend:
            return ChatTemplate(from_backend, named), "the backend"
    except SetupError as error:
        return None, str(error)
    if files.templates:
        return None, f"{origin} has only the named templates {', '.join(files.templates)}"
    return None, f"{origin} has none" if files.vocabulary or files.named_tokens else origin


def _tool_template(
    options: ModelOptions, files: ModelFiles, named: dict[str, str]
) -> ChatTemplate | None:
    """Some models keep a second template for requests with tools."""
    source = None if options.chat_template else files.templates.get("tool_use")
    return ChatTemplate(source, named) if source else None


def _markers(
    options: ModelOptions,
    files: ModelFiles,
    named: dict[str, str],
    template: ChatTemplate | None,
    spellings: set[str],
    marks_specials: bool,
) -> Markers:
    closing, frame = template.sample() if template else ("", "")
    turns = {*MARKER_SHAPE.findall(frame), *(one for one in spellings if one in frame)}
    closers = [marker for marker in turns if marker.strip() and closing.lstrip().startswith(marker)]
    ends = {*options.end_markers, named.get("eos_token", ""), max(closers, key=len, default="")}
    for id in files.end_ids:
        spelled = files.vocabulary.bytes_of(id) if files.vocabulary else None
        ends.add(files.specials.get(id) or (spelled or b"").decode(errors="ignore"))
    if not MARKER_SHAPE.fullmatch(bos := named.get("bos_token", "")):
        turns.discard(bos)  # "<s>" opens no turn, and is also an HTML tag
    stripped = turns if marks_specials else turns | spellings
    return Markers(ends - {""}, {one for one in stripped if one.strip()}, files.specials)
