"""Chats whose counts multiply are refused before the template or the tokenizer runs."""

from tests.support.model import END_OF_TURN
from tests.support.served import user


def test_too_many_messages(engines):
    served = engines["vllm"]
    answer = served.chat(messages=[user("")] * 33_000)
    assert answer.failure == (400, "context_length_exceeded") and not served.backend.calls
    assert "33000 messages" in answer.error["message"]


def test_large_variables_beside_many_messages(engines):
    served, variables = engines["vllm"], {"eos_token": "x" * 2**20}
    answer = served.chat(messages=[user("")] * 40, chat_template_kwargs=variables)
    assert answer.failure == (400, "invalid_request") and answer.blames("chat_template_kwargs")
    assert served.chat(chat_template_kwargs=variables).status == 200


def test_many_turns_that_spell_a_special_token(served):
    answer = served.chat(messages=[user(f"{number}{END_OF_TURN}") for number in range(2000)])
    assert answer.failure in {(400, "context_length_exceeded"), (400, "invalid_request")}
