"""/openapi.json is valid, and true to what the gateway takes and answers."""

import jsonschema_rs
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from gateway.api.routes import ROUTES
from tests.support.backends.tgi import Tgi
from tests.support.gateway import REPOSITORY
from tests.support.served import CHAT, serve, user
from tests.support.shared_data import json_lines, shared_file

KEY = {"authorization": "Bearer secret-1"}


@pytest.fixture(scope="module")
def http():
    with serve(Tgi(), headers=KEY, api_keys=["secret-1"], playground=True) as served:
        yield served.gateway.http


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json", headers=KEY).json()


def validator(document, described):
    schema = described["content"]["application/json"]["schema"]
    return jsonschema_rs.Draft202012Validator(schema | {"components": document["components"]})


def body_of(document, path):
    return validator(document, document["paths"][path]["post"]["requestBody"])


def test_it_is_valid_and_has_every_route(document):
    OpenAPIV31SpecValidator(document).validate()
    playground = {"/playground", "/playground/explain"}
    assert document["paths"].keys() == {route.path for route in ROUTES} | playground


def test_every_route_behaves_as_described(http, document):
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        assert ("requestBody" in operation) == (method == "post")
        assert (http.request(method, path).status_code == 401) == bool(operation["security"])
        reply = http.request(method, path, headers=KEY)
        if method == "get":
            kind = reply.headers["content-type"].partition(";")[0]
            assert kind in operation["responses"]["200"]["content"]
        else:
            validator(document, operation["responses"]["default"]).validate(reply.json())


@pytest.mark.parametrize("source", ["the repository's", "all"])
def test_recorded_client_requests_fit_it(document, source):
    name = "client-requests.jsonl"
    file = shared_file(name) if source == "all" else REPOSITORY / "tests/data" / name
    posted = [one for one in json_lines(file) if one["method"] == "POST"]
    assert len(posted) > 20
    for request in posted:
        body_of(document, request["path"]).validate(request["body"])


@pytest.mark.parametrize(
    ("path", "good", "wrong"),
    [
        (CHAT, {"messages": [user("Hi")]}, {"temperature": 3}),
        (CHAT, {"messages": [user("Hi")]}, {"messages": []}),
        (CHAT, {"messages": [user("Hi")]}, {"messages": [{"role": "king", "content": "Hi"}]}),
        (CHAT, {"messages": [user("Hi")]}, {"max_tokens": 0}),
        ("/v1/completions", {"prompt": [[7, 8]], "unknown": 1}, {"prompt": [-1]}),
        ("/v1/responses", {"input": "Hi"}, {"input": []}),
        ("/v1/responses", {"instructions": "Hi"}, {"instructions": ""}),
        ("/v1/messages", {"messages": [user("Hi")]}, {"max_tokens": 0}),
        ("/v1/messages/count_tokens", {"messages": [user("Hi")]}, {"system": 1}),
        ("/generate", {"inputs": "Hi"}, {"parameters": {"max_new_tokens": 0}}),
        ("/tokenize", {"prompt": "Hi"}, {"prompt": 1}),
        ("/detokenize", {"tokens": [7]}, {"tokens": ["7"]}),
    ],
)
def test_it_agrees_with_the_gateway_on_what_is_wrong(http, document, path, good, wrong):
    for body, status in ((good, 200), (good | wrong, 400)):
        assert http.post(path, json=body, headers=KEY).status_code == status
        assert body_of(document, path).is_valid(body) == (status == 200)
