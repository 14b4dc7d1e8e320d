"""The kinds of value that settings have, read as people type them."""

import re
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit, urlunsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from gateway.raw.parsing import FAMILIES
from gateway.upstream.dialects import NAMED

T = TypeVar("T")

# People paste the URL that they last called, not the server's root.
_PASTED_ROUTE = re.compile(
    r"(/api/generate|/generate|/generate_stream|/completion|/info|/health"
    r"|/v1(/completions|/chat/completions|/models|/embeddings)?|/chat/completions)?/*$"
)


def backend_url(typed: str) -> str:
    typed = typed.strip()
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
        port = parts.port
    except ValueError:  # its text may quote part of a password
        raise ValueError("expected a URL such as http://tgi:8080, with a valid port") from None
    if parts.scheme.removeprefix("dns+") not in ("http", "https"):
        raise ValueError("a backend URL starts with http://, https:// or dns+http://")
    if parts.hostname in (None, "http", "https") or port == 0 or re.search(r"[^!-~]", typed):
        raise ValueError("expected a URL such as http://tgi:8080")
    if parts.username is not None or parts.query:
        raise ValueError("a backend URL takes no credentials or query; set backend_token")
    return urlunsplit((parts.scheme, parts.netloc, _PASTED_ROUTE.sub("", parts.path), "", ""))


def redis_url(typed: str) -> str:
    typed = typed.strip()
    url = typed if "://" in typed else f"redis://{typed}"
    url = re.sub(r"^valkey", "redis", url)
    if not re.match(r"(rediss?(\+sentinel|\+cluster)?|unix)://", url):
        raise ValueError(
            "a Redis URL starts with redis://, rediss://, redis+sentinel://, redis+cluster:// "
            "or unix://"
        )
    try:
        parts = urlsplit(url)
    except ValueError:  # its text may quote part of the password
        raise ValueError("check the host, and percent-encode [ and ] in the password") from None
    if parts.scheme != "unix":
        # Part of an unencoded password would be taken for the host or the path, and be logged.
        if "#" in url or "@" in parts.path + parts.query:
            raise ValueError("percent-encode the password: / is %2F, # is %23, ? is %3F, @ is %40")
        plain = "sentinel" not in parts.scheme
        if not parts.hostname or (plain and not re.fullmatch(r"(/\d*)?/?", parts.path)):
            raise ValueError("expected a URL such as redis://host:6379/0")
    return url


def _bare_host(host: str) -> str:
    if host.count(":") == 1 or "/" in host or "]:" in host:
        raise ValueError("give only an address or a name; the port is a setting of its own")
    return host


def header_safe(secret: str) -> str:
    # A secret mounted from a file usually ends in a newline.
    secret = secret.strip()
    if not re.fullmatch(r"[ -~]+", secret):
        raise ValueError("must be printable ASCII, and not empty")
    return secret


def _not_pem(path: str) -> str:
    """A later error would quote it. The second sign is the first in base64."""
    if "-----BEGIN" in path or path.startswith("LS0tLS1CRUdJT"):
        raise ValueError("give the path of a PEM file, not its content")
    return path


def _known_dialect(name: str) -> str:
    name = name.lower().replace(".", "").replace("-", "")
    if name not in NAMED:
        raise ValueError(f"expected one of {', '.join(NAMED)}")
    return name


def _known_family(name: str) -> str:
    for known in FAMILIES:
        if known.lower() == name.lower():
            return known
    raise ValueError(f"expected one of {', '.join(FAMILIES)}")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _any_number(value: Any) -> Any:
    """None, one or several."""
    if value is None:
        return []
    return [value] if isinstance(value, str | int | float) else value


def _as_written(values: list[str]) -> list[str] | str | None:
    return values if len(values) > 1 else next(iter(values), None)


def _without_percent(weight: Any) -> Any:
    return weight.removesuffix("%") if isinstance(weight, str) else weight


def _some_weight(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("give at least one model a weight above 0, as in {v1: 95, v2: 5}")
    return weights


def _as_urls(value: Any) -> Any:
    """Commas separate URLs in a flag and in the file, as they do in the variable."""
    listed = _as_list(value)
    if not (isinstance(listed, list | tuple) and all(isinstance(one, str) for one in listed)):
        return listed
    return [url for one in listed for url in one.rstrip(", ").split(",")]


def _none_if_blank(value: Any) -> Any:
    return None if isinstance(value, str) and not value.strip() else value


def _model_or_switch(value: Any) -> Any:
    return {"true": "true", "1": "true", "false": None, "0": None}.get(str(value).lower(), value)


def _false_is_off(value: Any) -> Any:
    # YAML 1.1 reads a bare `off` as false.
    return "off" if value is False else value


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
Secret = Annotated[str, AfterValidator(header_safe)]
PemFile = Annotated[Text, AfterValidator(_not_pem)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]
Backends = Annotated[list[Annotated[str, AfterValidator(backend_url)]], BeforeValidator(_as_urls)]
Redis = Annotated[Annotated[str, AfterValidator(redis_url)] | None, BeforeValidator(_none_if_blank)]
Host = Annotated[Text, AfterValidator(_bare_host)]
LocalModel = Annotated[Text | None, BeforeValidator(_model_or_switch)]
DialectName = Annotated[str, AfterValidator(_known_dialect)]
FamilyName = Annotated[str, AfterValidator(_known_family)]
Listed = BeforeValidator(_as_list)
AnyNumber = Annotated[list[T], BeforeValidator(_any_number), PlainSerializer(_as_written)]
_Weight = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_without_percent)]
Weights = Annotated[dict[Text, _Weight], AfterValidator(_some_weight)]
CachePolicy = Annotated[Literal["all", "deterministic", "off"], BeforeValidator(_false_is_off)]
