"""The model list in Codex's own shape, from which it learns when to compact."""

from gateway.core.request import Json

_MOST_ROOM = 8192  # tokens that are left for one more step, and then for its summary
_TOOL_OUTPUT_BYTES = 10_000  # what Codex keeps for a model that it does not know
_EFFORTS = {"low": "Think briefly", "medium": "Think as usual", "high": "Think at length"}
# Codex refuses an entry without instructions, and uses them in place of its own.
_INSTRUCTIONS = """\
You are a coding agent in the Codex CLI, working in the user's project on their computer.

- Carry the task through before you end your turn. Ask only when you cannot go on without an answer.
- Read the code before you change it. Search with `rg`, and read long files in parts.
- Obey each AGENTS.md for the files in its folder and below. The user's own words come first.
- Edit files with `apply_patch`. Keep a change small, and in the style of the code around it.
- Run the tests or the build that cover your change, and mend what you broke.
- Leave alone changes that you did not make. Do not commit, and do not run a command that \
destroys work, unless you are asked to.
- End with a short account of what you changed, what you checked, and what is left. Never say that \
something works unless you saw it work.
"""


def codex_entry(name: str, context: int | None, place: int) -> Json:
    """Codex takes the entry with the lowest `place` unless it is told a model."""
    return {
        "slug": name,
        "display_name": name,
        "priority": place,
        "visibility": "list",
        "supported_in_api": True,
        "base_instructions": _INSTRUCTIONS,
        "context_window": context,
        "auto_compact_token_limit": context and context - min(context // 4, _MOST_ROOM),
        "input_modalities": ["text"],
        "supported_reasoning_levels": [
            {"effort": effort, "description": meaning} for effort, meaning in _EFFORTS.items()
        ],
        "support_verbosity": False,
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "experimental_supported_tools": [],
        "truncation_policy": {"mode": "bytes", "limit": _TOOL_OUTPUT_BYTES},
    }
