"""What start-up says of each model that it finds, with a request to try."""

import json
import logging
import shlex

from gateway.config.settings import Settings
from gateway.core.request import Json
from gateway.hosted.generator import HostedGenerator
from gateway.hosted.model import HostedModel
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator
from gateway.raw.model.profile import Profile
from gateway.upstream.vectors.calling import BackendVectors

log = logging.getLogger("gateway")

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_EMBEDDINGS, _RERANK = "/v1/embeddings", "/v1/rerank"
_QUESTION = "What is 4*2 ?"
_EXAMPLES: dict[str, Json] = {
    _CHAT: {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0},
    _COMPLETIONS: {"prompt": _QUESTION, "temperature": 0},
    _EMBEDDINGS: {"input": _QUESTION},
    _RERANK: {"query": _QUESTION, "documents": ["The sky is blue.", "4 times 2 is 8."]},
}
_POLICIES = {
    "all": "every valid answer, so a repeated request repeats its answer even when it samples "
    "(send x-use-cache: 0, or use --cache deterministic)",
    "deterministic": "greedy and seeded answers",
}


def announce(model: ServedModel, settings: Settings, url: str, store_address: str) -> None:
    options = model.options
    cache = "off"
    if options.cache != "off":
        cache = f"{store_address}, for {options.cache_ttl:g} s: {_POLICIES[options.cache]}"
    lines, route, warning = [f"Model:    {model.name}"], _CHAT, None
    generator = model.generator
    if isinstance(generator, RawGenerator) and (profile := generator.profile):
        lines, route = _described(profile), _CHAT if profile.template else _COMPLETIONS
        warning = profile.warning
    elif isinstance(generator, RawGenerator) and (vectors := generator.vectors):
        lines = vectors_described(vectors)
        route = _EMBEDDINGS if "embed" in generator.tasks else _RERANK
        warning = None if generator.tasks else "it does not generate, embed or rerank"
        cache = cache if options.cache == "off" else f"{store_address}, for {options.cache_ttl:g} s"
    elif isinstance(generator, HostedGenerator) and (hosted := generator.found):
        lines = hosted_described(hosted)
    lines += [f"Cache:    {cache}", f"Try it:   {_curl(model.name, settings, url, route)}"]
    if settings.serves_playground and route in (_CHAT, _COMPLETIONS):
        lines.append(f"Or chat:  {url}/playground")
    log.info("\n".join(lines))
    if warning:
        log.warning("%s: %s", model.name, warning)


def _described(profile: Profile) -> list[str]:
    template = f"from {profile.template_source}"
    if profile.template is None:
        template = f"none ({profile.template_source}); chat needs --tokenizer or --chat-template"
    lines = [
        f"Model:    {profile.name} (context {profile.context or 'unknown'})",
        f"Dialect:  {profile.dialect.name} {profile.dialect.facts.version}",
        f"Template: {template}",
    ]
    if profile.tooling and profile.tooling.known:
        lines.append(f"Family:   {profile.tooling.family.name}")
    if flag := profile.dialect.scoring_flag():  # no warning, since the server may well have it
        lines.append(f"Scoring:  of prompts works only if the backend was started with {flag}")
    return lines


def vectors_described(vectors: BackendVectors) -> list[str]:
    (engine, *_), tasks = vectors.backends.identity, vectors.abilities.tasks
    embeddings = f"{_EMBEDDINGS} ({vectors.width or 'unknown'} dimensions)"
    routes = [embeddings] * ("embed" in tasks) + [_RERANK] * ("rerank" in tasks)
    return [
        f"Model:    {vectors.backends.model_name} (context {vectors.context or 'unknown'})",
        f"Dialect:  {engine} {vectors.dialect.facts.version}",
        f"Serves:   {', '.join(routes) or 'nothing'}",
    ]


def hosted_described(model: HostedModel) -> list[str]:
    return [
        f"Model:    {model.backends.model_name} (context {model.context or 'unknown'})",
        f"Dialect:  openai, so the backend renders the prompt of {model.model_id}",
    ]


def _curl(name: str, settings: Settings, url: str, route: str) -> str:
    header = ' -H "Authorization: Bearer $API_KEY"' if settings.api_keys or settings.keys else ""
    data = json.dumps({"model": name, **_EXAMPLES[route]})
    return f"curl {url}{route}{header} -d {shlex.quote(data)}"
