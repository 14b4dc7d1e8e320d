"""`gateway doctor`: what a backend is, what goes wrong on it, and how to serve it."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import aclosing

from gateway.announce import hosted_described, vectors_described
from gateway.config.settings import Settings
from gateway.config.sources import flag_name, variable_name
from gateway.core.errors import BackendFault
from gateway.diagnosis.probes import Finding, Probes, Reply
from gateway.diagnosis.session import CHAT, Session, pooled_generator, unusable
from gateway.diagnosis.terminal import heading, printable
from gateway.hosted.model import HostedModel
from gateway.raw.model.profile import Profile
from gateway.upstream.dialects.base import notices
from gateway.upstream.vectors.calling import BackendVectors

SETTINGS = ("backend_token", "dialect", "tokenizer", "backend_model")
# Long enough to load a model. Nothing is retried, so that each answer is the backend's first.
PATIENCE = {"total_timeout": 120, "retries": 0, "failover": False}

_FAILURES = {
    "No chat template is applied": Probes.template,
    "A format is not kept": Probes.format,
    "Stops, markers and finish reasons leak": Probes.endings,
    "Evaluation harnesses break": Probes.harness,
    "A tiny temperature gives NaN": Probes.temperature,
}
_GREETING = {"role": "user", "content": "Say hi."}
_SHOWN_CHARACTERS = 200
_NO_PLACES = (
    "Places:   unlimited, as the engine gives no number; set replica_concurrency so that keys "
    "share it fairly"
)


async def examine(settings: Settings, say: Callable[[str], None]) -> bool:
    """False if the backend failed one of the gateway's own calls."""
    async with aclosing(Session(settings)) as session:
        (model,) = session.service.catalog.models
        generator = pooled_generator(model)
        await session.discover(generator)
        profile = generator.found
        if not isinstance(profile, Profile):
            return await _examine_briefly(session, profile, say)
        say("\n".join(map(printable, _facts(profile))))
        probes, findings = Probes(session, model, profile), []
        for number, (title, probe) in enumerate(_FAILURES.items(), 1):
            try:
                findings.append(await probe(probes))
            except BackendFault as fault:
                raise unusable(settings.backends[0], fault) from None
            say(f"\n{heading(f'{number}. {title}')}")
            say("\n".join(f"   {printable(line)}" for line in _evidence(findings[-1])))
        seen = sum(bool(finding.faults) for finding in findings)
        say(f"\nThe bare backend showed {seen} of the {len(findings)} failures.")
        works = all(one.gateway.status < 500 for finding in findings for one in finding.trials)
        if not works:
            say("It also failed calls from the gateway. See its log before you serve it.")
        for notice in await _notices(profile, probes):
            say(printable(f"Note: {notice}"))
        if warning := profile.warning:
            say(printable(f"Warning: {warning}"))
        if profile.template is None:
            say("Chat needs a template: add --tokenizer with the model's Hub repository or folder.")
        say("\n".join(map(printable, _advice(settings))))
        return works


async def _examine_briefly(session: Session, found: object, say: Callable[[str], None]) -> bool:
    """The five failures are those of a raw route for text, which these backends do not have."""
    if isinstance(found, BackendVectors):
        lines, works = vectors_described(found), bool(found.abilities.tasks)
    else:
        assert isinstance(found, HostedModel)
        outcome = await session.ask(CHAT, {"messages": [_GREETING], "max_tokens": 32})
        answer = outcome.error.message if outcome.error else repr(outcome.choices[0].text)
        lines = [*hosted_described(found), f"Chat:     {outcome.status} {answer}"]
        works = outcome.error is None
    say("\n".join(map(printable, [*lines, *_advice(session.service.settings)])))
    return works


async def _notices(profile: Profile, probes: Probes) -> list[str]:
    lines, flag = notices(profile.dialect), profile.dialect.scoring_flag()
    if flag and not await probes.scores_prompts():
        lines.append(f"It does not score prompts, as evaluation harnesses need. Add {flag}.")
    return lines


def _facts(profile: Profile) -> list[str]:
    dialect, facts, source = profile.dialect, profile.dialect.facts, profile.template_source
    places = profile.backends.pool.places or facts.places
    return [
        f"Dialect:  {dialect.name}",
        f"Version:  {facts.version}",
        f"Model:    {profile.name}" + f" ({facts.dtype})" * bool(facts.dtype),
        f"Limits:   {profile.context or 'unknown'} tokens of context, "
        f"{profile.max_input or 'unknown'} of prompt",
        f"Places:   {places} calls at once" if places else _NO_PLACES,
        f"Template: from {source}" if profile.template else f"Template: none ({source})",
    ]


def _evidence(finding: Finding) -> Iterator[str]:
    for trial in finding.trials:
        yield f"Asked:     {trial.asked}"
        yield f"  Bare:    {_shown(trial.bare)}"
        yield f"  Gateway: {_shown(trial.gateway)}"
    if finding.faults:
        yield f"Verdict:   seen: {'; '.join(finding.faults)}"
    else:
        yield f"Verdict:   unclear: {finding.doubt}" if finding.doubt else "Verdict:   not seen"


def _shown(reply: Reply) -> str:
    text = reply.text[:_SHOWN_CHARACTERS] + "…" * (len(reply.text) > _SHOWN_CHARACTERS)
    if reply.finish is None:
        return f"{reply.status} {text}"
    if reply.status != 200:
        return f"{reply.status} {reply.finish}: {text}"
    return f"200 {text!r} ({reply.finish}{', null logprobs' * reply.nan})"


def _advice(settings: Settings) -> Iterator[str]:
    command = ["gateway", "serve", "--backend", settings.backends[0]]
    for name in SETTINGS:
        if name != "backend_token" and (value := getattr(settings, name)):
            command += [flag_name(name), value]
    token = f"Put the backend's token in {variable_name('backend_token')}, then run:"
    yield token if settings.backend_token else "To serve it, run:"
    yield f"  {shlex.join(command)}"
