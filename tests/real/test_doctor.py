"""`gateway doctor` on a real llama.cpp, which must accept every bare request."""

import re

import pytest

from tests.support.commands import run_command


@pytest.mark.parametrize("llamacpp_build", ["xllamacpp"], indirect=True)  # the other is slow
def test_a_real_engine_is_examined(llamacpp_url):
    done = run_command("doctor", llamacpp_url)
    assert done.exit_code == 0, done.output
    assert re.findall(r"Bare: +(\d+)", done.stdout) == [*["200"] * 4, "404", *["200"] * 3]
    assert "Bare:    200 ' 5, 6, ' (word)\n     Gateway: 200 ' 5, 6, ' (stop)" in done.stdout
    template, _, _, _, temperature = re.findall(r"Verdict: +([\w ]+)", done.stdout)
    assert (template, temperature) == ("seen", "not seen")
