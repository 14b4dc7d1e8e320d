"""The coding agents, each set up with its block from docs/clients.md."""

import json
import re

from tests.clients.sandbox import installed
from tests.support.gateway import REPOSITORY


def block(heading):
    section = (REPOSITORY / "docs/clients.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"(?ms)^```\w+\n(.*?)^```", section)[1]


class ClaudeCode:
    asks_for_summary = "create a detailed summary of"

    def read(self, path):
        return "Read", {"file_path": path}

    def write(self, path, text):
        return "Write", {"file_path": path, "content": text}

    def run(self, sandbox, task, knows_context):
        sandbox.link("claude", installed("node_modules/@anthropic-ai/claude-code-*/claude"))
        assert not knows_context, "the manual advises against telling it"
        quiet = ("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER")
        env = dict.fromkeys((*quiet, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1")
        return sandbox.run(
            block("Claude Code"), ["-p", task, "--permission-mode", "acceptEdits"], env
        )


class Codex:
    asks_for_summary = "CONTEXT CHECKPOINT COMPACTION"
    model = "coder"

    def read(self, path):
        return "exec_command", {"cmd": f"cat {path}"}

    def write(self, path, text):
        return "exec_command", {"cmd": f"echo '{text}' > {path}"}

    def run(self, sandbox, task, knows_context):
        sandbox.link("codex", installed("node_modules/.bin/codex"))
        catalog = 'model_catalog_url = "http://127.0.0.1:8000/v1/models"\n' * knows_context
        sandbox.write(".codex/config.toml", block("Codex") + catalog)
        quiet = ("analytics.enabled", "feedback.enabled", "check_for_update_on_startup")
        arguments = [f"--config={name}=false" for name in quiet]
        arguments += ["--skip-git-repo-check", "--sandbox=workspace-write", f"--model={self.model}"]
        return sandbox.run("codex exec", [*arguments, task], {"GATEWAY_KEY": "unused"})


class CodexWithPatches(Codex):
    """For a model whose name it knows, Codex offers a custom tool."""

    model = "gpt-5.5"

    def write(self, path, text):
        return "apply_patch", {
            "input": f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"
        }


class Opencode:
    asks_for_summary = "context summarization agent"

    def read(self, path):
        return "read", {"filePath": path}

    def write(self, path, text):
        return "write", {"filePath": path, "content": text}

    def run(self, sandbox, task, knows_context):
        sandbox.link("opencode", installed("node_modules/opencode-*-*/bin/opencode"))
        settings = json.loads(block("opencode"))
        if not knows_context:
            del settings["provider"]["gateway"]["models"]["coder"]["limit"]
        sandbox.write(".config/opencode/opencode.json", json.dumps(settings))
        quiet = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        # After an overflow it finishes the task, but still exits with 1.
        script = "opencode run" if knows_context else 'opencode run "$@" || :'
        return sandbox.run(script, [task], {f"OPENCODE_DISABLE_{one}": "1" for one in quiet})
