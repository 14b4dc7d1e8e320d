"""Real agent frameworks complete tool round trips and structured answers."""

import agents
import instructor
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.agents import bare_call, call, pieces
from tests.support.served import user

QUESTION = "Weather in Oslo?"


class Home(pydantic.BaseModel):
    city: str


class Person(pydantic.BaseModel):
    name: str
    homes: list[Home]


ADA = Person(name="Ada", homes=[Home(city="Oslo")])


def weather(city: str) -> str:
    """Get the weather."""
    return f"sunny in {city}"


def script(backend_call):
    """A model that calls the tool, and then repeats its result or obeys its grammar."""
    prompt, grammar = backend_call.prompt, str(backend_call.grammar)
    if '"weather"' in prompt and "sunny in Oslo" not in prompt:
        return pieces(call("weather", city="Oslo"))
    for name in ("final_result", "Person"):
        if name in grammar and "arguments" in grammar:
            return pieces(bare_call(name, **ADA.model_dump()))
    return pieces(ADA.model_dump_json() if backend_call.grammar else "It is sunny.")


@pytest.fixture(params=["tgi-3.3", "llamacpp"])
def served(engines, request):
    served = engines[request.param]
    served.backend.play_by(script)
    return served


@pytest.fixture
async def client(served):
    async with openai.AsyncOpenAI(base_url=f"{served.gateway.url}/v1", api_key="-") as client:
        yield client


def test_the_sdk_parses_and_streams(served):
    sdk, asked = served.gateway.openai, {"model": served.name, "messages": [user(QUESTION)]}
    assert (
        sdk.chat.completions.parse(**asked, response_format=Person).choices[0].message.parsed == ADA
    )
    tool = openai.pydantic_function_tool(Home, name="weather")
    with sdk.chat.completions.stream(**asked, tools=[tool]) as stream:
        message = stream.get_final_completion().choices[0].message
    (made,) = message.tool_calls
    assert made.function.parsed_arguments == Home(city="Oslo")
    asked["messages"] += [
        message,
        {"role": "tool", "tool_call_id": made.id, "content": weather("Oslo")},
    ]
    answer = sdk.chat.completions.create(**asked, tools=[tool])
    assert answer.choices[0].message.content == "It is sunny."


def test_the_sdk_streams_responses(served):
    responses, asked = served.gateway.openai.responses, {"model": served.name, "input": QUESTION}
    with responses.stream(**asked, text_format=Person) as stream:
        assert stream.get_final_response().output_parsed == ADA
    with responses.stream(
        **asked, tools=[openai.pydantic_function_tool(Home, name="weather")]
    ) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == Home(city="Oslo")


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize(("output_type", "output"), [(None, "It is sunny."), (Person, ADA)])
async def test_openai_agents(served, client, stream, api, output_type, output):
    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("a", model=api(served.name, client), tools=tools, output_type=output_type)
    if stream:
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, QUESTION)
    assert result.final_output == output
    assert "sunny in Oslo" in served.backend.calls[-1].prompt


@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatModel])
@pytest.mark.parametrize(("output_type", "output"), [(str, "It is sunny."), (Person, ADA)])
async def test_pydantic_ai(served, client, stream, api, output_type, output):
    model = api(served.name, provider=OpenAIProvider(openai_client=client))
    agent = pydantic_ai.Agent(model, tools=[weather], output_type=output_type)
    if stream:
        async with agent.run_stream(QUESTION) as result:
            assert await result.get_output() == output
    else:
        assert (await agent.run(QUESTION)).output == output
    assert "sunny in Oslo" in served.backend.calls[-1].prompt


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(served, stream, responses):
    url = f"{served.gateway.url}/v1"
    options = {"streaming": stream, "use_responses_api": responses}
    model = ChatOpenAI(model=served.name, base_url=url, api_key="-", **options)
    message = model.bind_tools([weather]).invoke(QUESTION)
    (made,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": made["id"], "content": weather(**made["args"])}
    assert (
        model.bind_tools([weather]).invoke([user(QUESTION), message, result]).text == "It is sunny."
    )
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Person, method=method).invoke("Ada?") == ADA


@pytest.mark.parametrize("mode", [instructor.Mode.TOOLS, instructor.Mode.JSON])
def test_instructor(served, mode):
    client = instructor.from_openai(served.gateway.openai, mode=mode)
    person = client.create(model=served.name, messages=[user("Ada?")], response_model=Person)
    assert person.model_dump() == ADA.model_dump()
    assert len(served.backend.calls) == 1
