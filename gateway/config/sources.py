"""Reads the settings. Flags override variables, which override the file."""

import logging
import re
from collections.abc import Collection, Hashable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.config.conflicts import conflicts, nearest
from gateway.config.files import Files
from gateway.config.settings import Defaults, Key, ModelEntry, Settings
from gateway.config.values import header_safe
from gateway.core.errors import SetupError
from gateway.core.request import Json

log = logging.getLogger("gateway")

# The flag of a list setting is its name in the singular, and is given once for each item.
LISTS = {
    "backends": "backend",
    "aliases": "alias",
    "end_markers": "end_marker",
    "api_keys": "api_key",
    "cors_origins": "cors_origin",
}
FILE_ONLY = ("models", "keys", "defaults")
ADMIN_KEY = "GATEWAY_ADMIN_KEY"  # no setting: `gateway status` sends it

_PLURAL = {singular: plural for plural, singular in LISTS.items()}
_SECTIONS: dict[Any, type[BaseModel]] = {"models": ModelEntry, "keys": Key, "defaults": Defaults}
_SECRET = re.compile(r"\$(\$?)\{(\w+)\}")
_SHELL_FORM = re.compile(r"\A\$[A-Z][A-Z_0-9]+\Z|\A\$\(\w+\)\Z|(?<!\$)\$\{\w+:?[-=?+][^}]*\}")
# How YAML takes a secret that starts with * or !, which it would then quote.
_ALIAS_OR_TAG = re.compile(r".*(undefined alias|for the tag|undefined tag handle) .*")
_QUOTE_IT = "unknown alias or tag; put quotes around a value that starts with * or !"
# What Kubernetes sets in every pod of a namespace with a Service named gateway or gateway-*.
_INJECTED = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)")


def flag_name(setting: str) -> str:
    return "--" + LISTS.get(setting, setting).replace("_", "-")


def variable_name(setting: str) -> str:
    return f"GATEWAY_{LISTS.get(setting, setting).upper()}"


def settings_file(config: str | None, environment: Mapping[str, str]) -> str | None:
    return config or environment.get("GATEWAY_CONFIG")


def load_settings(
    flags: Json, config: str | None, environment: Mapping[str, str], files: Files | None = None
) -> Settings:
    """`files` is left with a record of each file that was read, even if the settings are wrong."""
    config, files = settings_file(config, environment), files or Files()
    from_file = _read_file(Path(config), environment, files) if config else {}
    from_variables = _read_variables(environment)
    origins = _origins(flags, from_variables)
    _let_win(origins, from_file.get("models"))
    settings = _validated(from_file | from_variables | flags, origins, config, files)
    return _consistent(settings, config)


def load_some(
    names: Collection[str], flags: Json, config: str | None, environment: Mapping[str, str]
) -> Settings:
    """Only these settings, for a command that needs no model and not every secret."""
    config, files = settings_file(config, environment), Files()
    from_file = _read_file(Path(config), environment, files, only=names) if config else {}
    wanted = {variable_name(name) for name in names}
    from_variables = _read_variables({k: v for k, v in environment.items() if k in wanted})
    origins = _origins(flags, from_variables)
    return _validated(from_file | from_variables | flags, origins, config, files)


def settings_from(
    config: str | PathLike[str] | Mapping[str, Any], environment: Mapping[str, str]
) -> Settings:
    """Settings from a file or its content. The environment is read only for a `${NAME}` in it."""
    files = Files()
    if isinstance(config, Mapping):
        name, values = None, _sections(_expand(dict(config), environment, "the configuration"))
    else:
        name, values = str(config), _read_file(Path(config), environment, files)
    return _consistent(_validated(values, {}, name, files), name)


def _origins(flags: Json, from_variables: Json) -> dict[str, str]:
    origins = {name: variable_name(name) for name in from_variables}
    return origins | {name: flag_name(name) for name in flags}


def _validated(values: Json, origins: dict[str, str], config: str | None, files: Files) -> Settings:
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problems = [_describe(problem, origins, config) for problem in error.errors()]
        raise SetupError("\n".join(problems)) from None
    return settings.model_copy(update={"keys": [_with_file(key, files) for key in settings.keys]})


def _consistent(settings: Settings, config: str | None) -> Settings:
    for problem in conflicts(settings):
        raise SetupError(f"{config}: {problem}" if config else problem)
    return settings


def _with_file(key: Key, files: Files) -> Key:
    """The key with the secrets in its `key_file`, so that the settings are a whole value."""
    if not key.key_file:
        return key
    where = f"key_file of {key.name!r}"
    try:
        # What names no file may be the key itself, typed in the wrong place.
        text = files.text(Path(key.key_file), called="the file that it names")
        lines = [line.strip() for line in text.splitlines()]
        secrets = [header_safe(line) for line in lines if line and not line.startswith("#")]
    except SetupError as error:
        raise SetupError(f"{where}: {error}") from None
    except ValueError:
        raise SetupError(f"{where}: each key in {key.key_file} must be printable ASCII") from None
    if not secrets:
        raise SetupError(f"{where}: {key.key_file} holds no key; write one on each line")
    return key.model_copy(update={"key": secrets})


def _let_win(origins: dict[str, str], models: Any) -> None:
    """Removes from each model in the file the settings that a flag or variable overrides."""
    listed = [*models.values()] if isinstance(models, dict) else models
    for model in listed if isinstance(listed, list) else ():
        for name in origins.keys() & model.keys() if isinstance(model, dict) else ():
            if name == "backends" and len(listed) > 1:
                raise SetupError(f"{origins[name]} cannot replace the backends of several models")
            log.warning("%s replaces a model's own %s in the file", origins[name], name)
            del model[name]


def _read_variables(environment: Mapping[str, str]) -> Json:
    names = [name for name in Settings.model_fields if name not in FILE_ONLY]
    known = {f"GATEWAY_{name.upper()}": name for name in names}
    known |= {variable_name(name): name for name in names}
    values: Json = {}
    injected = []
    for variable, value in sorted(environment.items()):
        name = known.get(variable)
        if not variable.startswith("GATEWAY_") or variable in ("GATEWAY_CONFIG", ADMIN_KEY):
            continue
        if value.startswith("tcp://") or (name is None and _INJECTED.search(variable)):
            injected.append(variable)
        elif name is None:
            log.warning("Ignoring the unknown variable %s%s", variable, nearest(variable, known))
        elif name in LISTS:
            if listed := [one.strip() for one in re.split(r"[,\n]", value) if one.strip()]:
                values[name] = listed
            elif name == "api_keys":  # an empty Secret must not leave the gateway open
                raise SetupError(f"{variable} is empty; give a key, or unset it to need none")
        elif value.strip():
            values[name] = value.strip()
    if injected:
        log.warning("Ignoring %s, which Kubernetes sets for a Service", ", ".join(injected))
    return values


class _Loader(yaml.SafeLoader):
    """Refuses a repeated name, of which YAML would keep only the last."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Leaves numbers and dates as text, for each setting to convert as it needs.

        YAML would read the API key 0123 as 83, and the model name 3.10 as 3.1.
        """
        numeric = node.tag.endswith((":int", ":float", ":timestamp"))
        if numeric and isinstance(node.value, str) and "e+" not in node.value:  # Helm writes 1e+06
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for name, _ in node.value:
            if isinstance(name, yaml.ScalarNode):
                if name.value in seen:
                    problem = f"{name.value} is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
                seen.add(name.value)
        return super().construct_mapping(node, deep)


def _read_file(
    path: Path, environment: Mapping[str, str], files: Files, only: Collection[str] | None = None
) -> Json:
    text = files.text(path)
    try:
        document, *more = [one for one in yaml.load_all(text, _Loader) if one is not None] or [{}]
        if only is not None and isinstance(document, dict):
            document = {name: one for name, one in _section(document).items() if name in only}
        document = _expand(document, environment, path)
    except yaml.MarkedYAMLError as error:  # its full text would quote the line, secrets and all
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        odd = re.search(r"(?m)^ *\t|\xa0", text)
        hint = "; use plain spaces, not tabs or no-break spaces" if odd else ""
        problem = _ALIAS_OR_TAG.sub(_QUOTE_IT, str(error.problem))
        raise SetupError(f"{path}, line {line}: {problem}{hint}") from None
    except RecursionError:
        raise SetupError(f"{path} nests too deep, or an alias refers to itself") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None
    if more or not isinstance(document, dict):
        raise SetupError(f"{path} must hold settings as `name: value` lines, in one document")
    return _sections(document)


def _sections(document: Json) -> Json:
    values = _section(document)
    models = values.get("models")
    if isinstance(models, dict):
        values["models"] = {name: _section(model) for name, model in models.items()}
    elif isinstance(models, list):
        values["models"] = [_section(model) for model in models]
    return dict(values)


def _section(values: Any) -> Any:
    """A flag's spelling works in the file too, and an empty value leaves the default."""
    if not isinstance(values, dict):
        return values
    section: Json = {}
    for typed, value in values.items():
        name = str(typed).replace("-", "_")
        name = _PLURAL.get(name, name)
        if name in section:
            raise SetupError(f"{name} is set twice, once as {typed}")
        if value is not None:
            section[name] = value
    return section


def _expand(value: Any, environment: Mapping[str, str], path: Path | str) -> Any:
    """`${NAME}` is replaced after parsing, so that a secret's characters are never YAML."""

    def secret(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if found[2] not in environment:
            raise SetupError(f"{path} uses {found[0]}, but that variable is not set")
        return environment[found[2]]

    if isinstance(value, dict):
        return {name: _expand(one, environment, path) for name, one in value.items()}
    if isinstance(value, list):
        return [_expand(one, environment, path) for one in value]
    if not isinstance(value, str):
        return value
    if _SHELL_FORM.search(value):  # left as text, "$KEY" would be a key that anyone can guess
        raise SetupError(f"{path}: write a variable as ${{NAME}}, with braces and no default")
    return _SECRET.sub(secret, value)


def _describe(problem: ErrorDetails, origins: dict[str, str], config: str | None) -> str:
    place = problem["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    where = origins.get(str(place[0])) or f"{config}: {path}"
    if problem["type"] != "extra_forbidden":
        return f"{where}: {problem['msg'].removeprefix('Value error, ')}"
    name = str(place[-1])
    # In both cases, what was taken for a name may be a secret.
    if ":" in name:
        return f"{where.removesuffix(name)}{name.partition(':')[0]}: put a space after the colon"
    if place[0] == "keys" and problem["input"] is None:
        return f"{where.removesuffix(f'.{name}')}: a word has no value; write a list as [old, new]"
    section = next((_SECTIONS[part] for part in place[-2::-1] if part in _SECTIONS), Settings)
    if name in Settings.model_fields:
        return f"{where}: this setting belongs at the top level"
    if name == "split":
        return f"{where}: this setting belongs to an entry of models"
    if name in Defaults.model_fields:
        return f"{where}: this setting belongs under defaults"
    return f"{where}: unknown setting{nearest(name, section.model_fields)}"
