"""What start-up says of each model that it finds, with a request to try."""

import json
import logging
import shlex

from gateway.config.settings import Settings
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator
from gateway.raw.model.profile import Profile

log = logging.getLogger("gateway")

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
    lines, chats, warning = [f"Model:    {model.name}"], True, None
    if isinstance(model.generator, RawGenerator):
        profile = model.generator.ready()
        lines, chats = _described(profile), profile.template is not None
        warning = profile.warning
    lines += [f"Cache:    {cache}", f"Try it:   {_curl(model.name, settings, url, chats)}"]
    if settings.serves_playground:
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


def _curl(name: str, settings: Settings, url: str, chat: bool) -> str:
    question = "What is 4*2 ?"
    body = {"messages": [{"role": "user", "content": question}]} if chat else {"prompt": question}
    route = "/v1/chat/completions" if chat else "/v1/completions"
    header = ' -H "Authorization: Bearer $API_KEY"' if settings.api_keys or settings.keys else ""
    data = json.dumps({"model": name, **body, "temperature": 0})
    return f"curl {url}{route}{header} -d {shlex.quote(data)}"
