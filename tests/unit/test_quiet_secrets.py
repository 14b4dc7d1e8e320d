"""What is wrong with a settings file goes to the log and to /status, so it quotes no secret."""

import pytest

from gateway.config.sources import settings_from
from gateway.core.errors import SetupError


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("keys: [{name: a, key:hunter2}]", "keys[0].key: put a space after the colon"),
        ("models: [{backend_token:hunter2 : x}]", "backend_token: put a space after the colon"),
        ("keys: [{name: a, key: old, hunter2}]", "keys[0]: a word has no value"),
        ("api_key: *hunter2", "line 2: unknown alias or tag; put quotes"),
        ("api_key: !hunter2", "line 2: unknown alias or tag; put quotes"),
        ("api_key: !hunter2!x", "line 2: unknown alias or tag; put quotes"),
        ("models: [{backend: 'http://me:hunter2/x@tgi'}]", "expected a URL"),
        ("keys: [{name: a, key_file: hunter2}]", "key_file of 'a': cannot read the file"),
        ("keys: [{name: a, key_file: a/hunter2+b==}]", "No such file"),
        ('keys: [{name: a, key_file: "hunter2\\0"}]', "no file can have such a name"),
        (f"keys: [{{name: a, key_file: {'hunter2' * 50}}}]", "name too long"),
        ("tls_key: '-----BEGIN PRIVATE KEY----- hunter2'", "tls_key: give the path of a PEM file"),
        ("backend_key: LS0tLS1CRUdJThunter2", "backend_key: give the path of a PEM file"),
        ("redis: redis://:a[hunter2]b@cache", "percent-encode"),
    ],
)
def test_a_slip_beside_a_secret_is_named_without_it(tmp_path, line, message):
    path = tmp_path / "gateway.yaml"
    path.write_text(f"backend: http://tgi\n{line}\n")
    with pytest.raises(SetupError) as raised:
        settings_from(path, {})
    assert message in str(raised.value)
    assert "hunter2" not in str(raised.value)
