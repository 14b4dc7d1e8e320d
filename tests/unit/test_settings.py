"""Settings as people really type them."""

import pytest

from gateway.config.sources import load_settings
from gateway.core.errors import SetupError

BACKEND = "backends: [http://a]\n"


@pytest.fixture
def load(tmp_path):
    def load(text=None, flags=None, **environment):
        path = tmp_path / "gateway.yaml"
        path.write_bytes(text if isinstance(text, bytes) else (text or "").encode())
        return load_settings(flags or {}, str(path), environment)

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    text = BACKEND + "port: 1\nhost: file\nworkers: 3"
    settings = load(text, {"port": "3"}, GATEWAY_PORT="2", GATEWAY_HOST="variable")
    assert (settings.port, settings.host, settings.workers) == (3, "variable", 3)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("tgi:8080", "http://tgi:8080"),
        (" HTTP://tgi:8080/ ", "http://tgi:8080"),
        ("http://tgi:8080/generate", "http://tgi:8080"),
        ("tgi/generate_stream/", "http://tgi"),
        ("https://host/team/llm/v1/", "https://host/team/llm"),
        ("localhost:11434/api/generate", "http://localhost:11434"),
        ("[::1]:8080/v1/chat/completions", "http://[::1]:8080"),
        ("dns+http://tgi:80/", "dns+http://tgi:80"),
    ],
)
def test_backend_urls(load, typed, url):
    assert load(flags={"backends": [typed]}).backends == [url]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    settings = load("backend: tgi\r\nname: größe\r\ncache: off\r\nredis:\r\n".encode(encoding))
    assert (settings.backends, settings.name, settings.cache) == (["http://tgi"], "größe", "off")


def test_secrets_come_from_variables_and_stay_text(load):
    text = BACKEND + "api-key: ${KEY}\nbackend_token: $${KEPT}\nname: 7"
    settings = load(text, KEY="a: [b] #c\n")
    assert (settings.api_keys, settings.backend_token) == (["a: [b] #c"], "${KEPT}")
    assert settings.name == "7"
    assert "#c" not in repr(settings)


@pytest.mark.parametrize("typed", ["0123", "3.10", "1_000", "0x1F", "12:30", "2024-01-01"])
def test_text_that_looks_like_a_number_stays_as_typed(load, typed):
    settings = load(BACKEND + f"api_key: {typed}\nmodels:\n  {typed}: {{}}")
    assert (settings.api_keys, settings.models[0].name) == ([typed], typed)


def test_numbers_are_read_by_their_setting(load):
    settings = load(BACKEND + "port: 08000\ncache_ttl: 0.50\nmax_body_bytes: 1.0e+06\n---\n")
    assert (settings.port, settings.cache_ttl, settings.max_body_bytes) == (8000, 0.5, 10**6)


def test_a_flag_beats_a_models_own_value(load, caplog):
    one = "models:\n- {name: a, backends: x, cache: all}\n"
    (model,) = load(one, {"cache": "off"}, GATEWAY_BACKEND="y").served_models()
    assert (model.cache, model.backends) == ("off", ["http://y"])
    assert "--cache replaces" in caplog.text
    with pytest.raises(SetupError, match="--backend cannot replace"):
        load(one + "- {name: b, backends: z}", {"backends": ["y"]})


def test_switches_blanks_and_commas(load):
    assert load("local: true").local == load(GATEWAY_LOCAL="1").local == "true"
    flags = {"backends": ("a:1, b:2", "c"), "redis": ""}
    settings = load(None, flags, GATEWAY_LOCAL="False")
    assert (settings.local, settings.redis) == (None, None)
    assert settings.backends == ["http://a:1", "http://b:2", "http://c"]


def test_list_variables(load):
    settings = load(GATEWAY_BACKEND="a, b,", GATEWAY_API_KEYS="one\ntwo\n", GATEWAY_REDIS="")
    assert (settings.backends, settings.api_keys) == (["http://a", "http://b"], ["one", "two"])
    assert settings.redis is None


@pytest.mark.parametrize("blank", ["", " \n", ","])
def test_a_blank_key_does_not_leave_the_gateway_open(load, blank):
    with pytest.raises(SetupError, match="GATEWAY_API_KEY is empty"):
        load(BACKEND, GATEWAY_API_KEY=blank)
    with pytest.raises(SetupError, match="not empty"):
        load(BACKEND + "api_keys: ${KEY}", KEY=blank.strip(","))


def test_what_kubernetes_injects_only_warns(load, caplog):
    injected = {"GATEWAY_PORT": "tcp://10.0.0.1:80", "GATEWAY_REDIS_SERVICE_HOST": "10.0.0.2"}
    assert load(BACKEND, GATEWAY_BAKEND="x", **injected).port == 8000
    assert "GATEWAY_PORT" in caplog.text
    assert "GATEWAY_BAKEND; did you mean GATEWAY_BACKEND?" in caplog.text


@pytest.mark.parametrize(
    "models",
    [
        "\n- {name: a, backend: x, cache: 'off'}\n- {name: b, backends: [y]}",
        "\n  a: {backend: x, cache: off}\n  b: {backends: y}",
    ],
)
def test_models_inherit_the_top_level(load, models):
    first, second = load(f"cache: deterministic\nretries: 5\nmodels:{models}").served_models()
    assert (first.name, first.cache, first.retries) == ("a", "off", 5)
    assert (second.backends, second.cache) == (["http://y"], "deterministic")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BACKEND + "cach: all", "cach: unknown setting; did you mean cache?"),
        (
            "models: [{name: a, backens: [x]}]",
            "models[0].backens: unknown setting; did you mean backends?",
        ),
        (BACKEND + "defaults: {temprature: 1}", "did you mean temperature?"),
        ("models: [{backends: x, redis: y}]", "models[0].redis: this setting belongs at the top"),
        (BACKEND + "cache: some", "'all', 'deterministic' or 'off'"),
        (BACKEND + "dialect: triton", "dialect: expected one of tgi"),
        (BACKEND + "idle_timeout: 0", "idle_timeout: Input should be greater than 0"),
        (BACKEND + "port: 1\nport: 2", "line 3: port is set twice"),
        (BACKEND + "backend: b", "backends is set twice"),
        (BACKEND + "api_keys: ['${MISSING}']", "${MISSING}, but that variable is not set"),
        (BACKEND + "\tport: 1", "line 2"),
        ("host:\xa0a\n" + BACKEND, "use plain spaces"),
        (BACKEND + "redis: http://r", "a Redis URL starts with"),
        ("backends: ftp://a", "backends[0]: a backend URL starts with"),
        ("backends: a:port", "backends[0]"),
        ("backends: http//a:80", "such as http://tgi:8080"),
        (BACKEND + "host: 0.0.0.0:8000", "the port is a setting of its own"),
        (BACKEND + "temperature: 0.7", "belongs under defaults"),
        (BACKEND + "redis: redis://h/abc", "such as redis://host:6379/0"),
        (BACKEND + "redis: redis://", "such as redis://host:6379/0"),
        (BACKEND + "api_key: $KEY", "as ${NAME}"),
        (BACKEND + "api_key: $(KEY)", "as ${NAME}"),
        (BACKEND + "api_key: ${KEY:-changeme}", "as ${NAME}"),
        (BACKEND + "api_key: s\nkeys: [{name: k, key: s}]", "keys[0]: another key has the same"),
        (BACKEND + "aliases: &a [*a]", "refers to itself"),
        (BACKEND + "---\nport: 1", "in one document"),
        ("- a", "must hold settings"),
        ("", "give --backend URL"),
        (b"name: gr\xf6\xdfe", "not UTF-8"),
        ("models: [{backends: a}, {backends: b}]", "models[0].name"),
        ("models: [{name: a, backends: a}, {name: b, alias: a, backends: b}]", "used twice"),
        ("models: [{name: a, backends: a, fallback: a}]", "models[0].fallback"),
        (BACKEND + "keys: [{name: k}]", "keys[0]: give either key or key_sha256"),
        (BACKEND + "name: big\nkeys: [{name: k, key: s, models: [bg]}]", "did you mean big?"),
    ],
)
def test_a_wrong_setting_is_named(load, text, message):
    with pytest.raises(SetupError) as caught:
        load(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "backends: http://user:hunter2@a",
        BACKEND + "backend_token: 'hunter2",
        BACKEND + "api_keys: [hunter2ß]",
        BACKEND + "redis: http://:hunter2@r",
        BACKEND + "redis: redis://:1234/hunter2@r",
        BACKEND + "redis: redis://:a@hunter2#3@r",
    ],
)
def test_an_error_does_not_quote_a_secret(load, text):
    with pytest.raises(SetupError) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_an_error_names_the_flag_or_variable(load):
    with pytest.raises(SetupError, match=r"--port: .*\nGATEWAY_WORKERS: "):
        load(BACKEND, {"port": "x"}, GATEWAY_WORKERS="0")
