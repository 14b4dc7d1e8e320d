"""Runs vLLM's own tool-parser tests, and records each whole text that they parse, with its result.

    python scripts/record_vllm_vectors.py VLLM_CHECKOUT VECTORS.jsonl

The Python must have vLLM and pytest. `tests/unit/test_parsing_vectors.py` reads the result.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

# Each test file, and the family that reads its models.
FILES = {
    f"tests/tool_parsers/test_{name}_tool_parser.py": family
    for family, names in {
        "hermes": "hermes granite4",
        "qwen-xml": "qwen3coder step3p5",
        "deepseek": "deepseekv3 deepseekv31 deepseekv32 deepseekv4",
        "glm": "glm4_moe glm47_moe",
        "kimi": "kimi_k2",
        "gemma4": "gemma4",
        "functiongemma": "functiongemma",
        "llama4": "llama4_pythonic",
        "pythonic": "pythonic olmo3",
        "lfm2": "lfm2",
        "minimax": "minimax_m2",
        "minimax-m3": "minimax_m3",
        "granite": "granite granite_20b_fc",
    }.items()
    for name in names.split()
} | {
    "tests/parser/engine/test_llama_json.py": "llama3",
    "tests/parser/engine/test_minimax_m2.py": "minimax",
    "tests/parser/engine/test_qwen3.py": "qwen-xml",
    "tests/parser/mistral/test_tool_calls.py": "mistral",
    "tests/tool_use/test_kimi_k3_tool_parser.py": "kimi-k3",
}
# The models' own tokenizers are not needed to parse a whole text, only their markers.
MARKERS = """
    <think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [ARGS]
    <|tool_call_start|> <|tool_call_end|> <|tool_call_begin|> <|tool_call_argument_begin|>
    <|tool_calls_section_begin|> <|tool_calls_section_end|> <｜tool▁calls▁begin｜>
    <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
"""


class Recorder:
    def __init__(self) -> None:
        self.vectors: list[dict[str, Any]] = []
        self._seen: list[dict[str, Any]] = []

    @pytest.fixture(scope="session")
    def default_tokenizer(self) -> Any:
        import vllm.tokenizers

        return vllm.tokenizers.get_tokenizer()

    def pytest_collection_finish(self) -> None:
        from vllm.parser.engine.parser_engine import ParserEngine
        from vllm.tool_parsers import ToolParser

        waiting = [ToolParser, ParserEngine]
        while waiting:
            parser = waiting.pop()
            waiting += parser.__subclasses__()
            if extract := vars(parser).get("extract_tool_calls"):
                parser.extract_tool_calls = self._recording(extract)

    def _recording(self, extract: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(extract)
        def record(parser: Any, model_output: str, request: Any = None, **named: Any) -> Any:
            result = extract(parser, model_output, request, **named)
            calls = [[one.function.name, one.function.arguments] for one in result.tool_calls]
            tools = [*_functions(getattr(parser, "tools", None) or getattr(parser, "_tools", None))]
            tools = tools or [*_functions(getattr(request, "tools", None))]
            self._seen.append({"text": model_output, "tools": tools, "calls": calls})
            self._seen[-1]["content"] = result.content
            return result

        return record

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" and report.passed:
            family = FILES[report.nodeid.partition("::")[0]]
            self.vectors += [{"test": report.nodeid, "family": family, **one} for one in self._seen]
        self._seen = []


def _functions(tools: Any) -> Iterator[dict[str, Any]]:
    for tool in tools if isinstance(tools, list) else ():
        function = getattr(tool, "function", tool)
        name, schema = getattr(function, "name", None), getattr(function, "parameters", None)
        if isinstance(name, str):
            yield {"name": name, "parameters": schema if isinstance(schema, dict) else {}}


def _use_one_tokenizer() -> None:
    import transformers
    import vllm.tokenizers
    from vllm.tool_parsers import ToolParserManager

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(MARKERS.split())
    vllm.tokenizers.get_tokenizer = lambda *given, **named: tokenizer
    transformers.AutoTokenizer.from_pretrained = lambda *given, **named: tokenizer
    for name in ToolParserManager.list_registered():  # they are imported on first use
        try:
            ToolParserManager.get_tool_parser(name)
        except ImportError:
            continue


def main(checkout: Path, target: Path) -> None:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    _use_one_tokenizer()
    os.chdir(checkout)
    sys.path.append(str(checkout))  # for its tests only: vLLM itself is already imported
    recorder, files = Recorder(), [name for name in FILES if Path(name).exists()]
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", "--noconftest"]
    options += [
        "-p",
        "tests.parser.engine.conftest",
    ]
    options += ["-k", "not mimo"]  # another model's cases among Qwen's
    pytest.main([*options, "--continue-on-collection-errors", *files], [recorder])
    distinct = {
        json.dumps([one["family"], one["text"], one["tools"]]): one for one in recorder.vectors
    }
    target.write_text("".join(json.dumps(one) + "\n" for one in distinct.values()))


if __name__ == "__main__":
    main(*[Path(argument).resolve() for argument in sys.argv[1:]])
