"""Prompt logprobs. Harnesses slice them by position, so they are exact or refused."""

from collections.abc import Sequence

from gateway.core.errors import nan_output, unsupported
from gateway.core.events import Token
from gateway.core.request import Call
from gateway.pipeline.job import Job


def scored_prompt(job: Job, call: Call, index: int, prefill: Sequence[Token]) -> Sequence[Token]:
    request, tokenizing = job.request, job.profile.tokenizing
    param = "echo" if request.echo else "decoder_input_details"
    if not prefill:
        if request.prefill == "required":
            raise unsupported(
                param,
                "The backend returned no prompt logprobs. Start TGI with "
                "--enable-prefill-logprobs, or enable them on your engine.",
            )
        return ()
    if any(token.logprob is None for token in prefill[1:]):
        raise nan_output()
    source = job.prompts[index // request.n]
    expected = call.prompt.ids if isinstance(source, str) else source
    exact = [token.id for token in prefill] == expected if expected else True
    if not exact or len(prefill) != (call.prompt.tokens or len(prefill)):
        if request.prefill != "required":
            return ()
        raise unsupported(
            param,
            "The backend scored other tokens than the prompt's, because it takes only text and "
            "tokenizes it again. Send the prompt as text, or as the ids that the tokenizer "
            "gives it, with BOS if it adds one.",
        )
    if request.echo and isinstance(source, str) and not source.startswith(tokenizing.bos):
        prefill = prefill[1:]  # the caller did not write this BOS
    for token in prefill:
        token.top = [one for one in token.top if one.logprob is not None][: request.logprobs]
    if prefill and tokenizing.vocabulary and not prefill[0].text and prefill[0].id is not None:
        spelled = tokenizing.vocabulary.bytes_of(prefill[0].id)  # vLLM leaves this token out
        prefill[0].text = (spelled or b"").decode(errors="ignore")
    if prefill:
        prefill[0].logprob, prefill[0].top = None, ()
    return prefill
