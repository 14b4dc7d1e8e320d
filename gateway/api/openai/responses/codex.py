"""Has Codex compact in time. A refusal does not make it: that ends its turn.

It learns a model's context from a catalog in its own shape, if it is given that URL. If not, it
assumes the context of OpenAI's models, and only a reply's `total_tokens` can tell it otherwise.
"""

from gateway.api.service import context_of
from gateway.catalog import Entry, models_of
from gateway.core.request import Json
from gateway.pipeline.job import ServedModel
from gateway.raw.generator import RawGenerator
from gateway.raw.model.profile import Profile

OWN_HEADER = b"x-codex-window-id"  # its `originator` differs with the program around it
FULL = 10_000_000  # a `total_tokens` that is past any context which Codex may assume

_MOST_ROOM = 16_384  # tokens that are left for one more step, and then for its summary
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


def catalog(entries: list[Entry]) -> list[Json]:
    """The models that can chat. Codex takes the first unless it is told another."""
    chatting = [entry for entry in entries if all(map(_chats, models_of(entry)))]
    named = [(name, entry) for entry in chatting for name in entry.names]
    return [_listing(name, entry, place) for place, (name, entry) in enumerate(named)]


def compaction_limit(entry: Entry) -> int | None:
    """The tokens from which a conversation with this model is due to be compacted."""
    room = _longest_prompt(entry)
    return room and room - min(room // 4, _MOST_ROOM)


def _longest_prompt(entry: Entry) -> int | None:
    profiles = filter(None, map(_profile, models_of(entry)))
    limits = [context_of(entry), *(profile.max_input for profile in profiles)]
    return min(filter(None, limits), default=None)


def _profile(model: ServedModel) -> Profile | None:
    return model.generator.profile if isinstance(model.generator, RawGenerator) else None


def _chats(model: ServedModel) -> bool:
    generator = model.generator
    if not isinstance(generator, RawGenerator):
        return True
    return bool(generator.profile.template) if generator.profile else not generator.vectors


def _sees(model: ServedModel) -> bool:
    """If not, Codex leaves images out. One that it sent would fail each later turn."""
    profile = _profile(model)
    return bool(profile and profile.vision)


def _listing(name: str, entry: Entry, place: int) -> Json:
    sees = all(map(_sees, models_of(entry)))
    return {
        "slug": name,
        "display_name": name,
        "priority": place,
        "visibility": "list",
        "supported_in_api": True,
        "base_instructions": _INSTRUCTIONS,
        "context_window": context_of(entry),
        "auto_compact_token_limit": compaction_limit(entry),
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
