"""Chats whose counts multiply are refused early, or rendered without holding up others."""

from select import select

from tests.support.backends.vllm import Vllm
from tests.support.model import END_OF_TURN, tiny_model
from tests.support.served import PLAIN, serve, user

# Its work grows with the fourth power of the number of messages.
SLOW_TEMPLATE = (
    "{% for m in messages %}" * 4
    + "{% set unused = messages | map(attribute='content') | join %}"
    + "{% endfor %}" * 4
    + "{% for m in messages %}{{ m.content }}{% endfor %}"
)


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


def test_a_small_chat_that_is_slow_to_render_holds_up_nobody():
    def chat(rounds):
        return [user("word"), *[{"role": "assistant", "content": " cat"}, user(" world")] * rounds]

    with serve(Vllm(model=tiny_model(SLOW_TEMPLATE)), **PLAIN) as served:
        with served.unread_chat(messages=chat(30)) as endless:
            for _ in range(20):
                assert served.gateway.http.get("/healthz").status_code == 200
            assert not select([endless], [], [], 0)[0]
        assert served.chat(messages=chat(5)).status == 200
        assert served.backend.calls[-1].prompt.endswith("word" + " cat world" * 5)
