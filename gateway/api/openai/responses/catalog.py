"""The model list in Codex's own shape, from which it learns when to compact."""

from gateway.catalog import Entry, models_of
from gateway.core.request import Json
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator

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


def codex_catalog(listings: list[Json], entries: list[Entry]) -> list[Json]:
    """The models that can chat. Codex takes the first unless it is told another."""
    by_name = {name: models_of(entry) for entry in entries for name in entry.names}
    return [
        _entry(one["id"], one["max_model_len"], place, all(map(_sees, by_name[one["id"]])))
        for place, one in enumerate(listings)
        if all(map(_chats, by_name[one["id"]]))
    ]


def _chats(model: ServedModel) -> bool:
    generator = model.generator
    if not isinstance(generator, RawGenerator):
        return True
    return bool(generator.profile.template) if generator.profile else not generator.vectors


def _sees(model: ServedModel) -> bool:
    """If not, Codex leaves images out. One that it sent would fail each later turn."""
    generator = model.generator
    profile = generator.profile if isinstance(generator, RawGenerator) else None
    return bool(profile and profile.vision)


def _entry(name: str, context: int | None, place: int, sees: bool) -> Json:
    return {
        "slug": name,
        "display_name": name,
        "priority": place,
        "visibility": "list",
        "supported_in_api": True,
        "base_instructions": _INSTRUCTIONS,
        "context_window": context,
        "auto_compact_token_limit": context and context - min(context // 4, _MOST_ROOM),
        "input_modalities": ["text", "image"] if sees else ["text"],
        "supported_reasoning_levels": [
            {"effort": effort, "description": meaning} for effort, meaning in _EFFORTS.items()
        ],
        "support_verbosity": False,
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "experimental_supported_tools": [],
        "truncation_policy": {"mode": "bytes", "limit": _TOOL_OUTPUT_BYTES},
    }
