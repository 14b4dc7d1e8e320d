"""What is measured. Each keeps its defaults, but for what holds it to loopback or caps the load."""

from collections.abc import Callable
from functools import partial
from typing import Any

import orjson

from benchmarks import vector_backend
from benchmarks.client import KEY
from benchmarks.lab import Lab, Process, free_port
from benchmarks.peers import installed, nginx, smg
from benchmarks.tgi import MODEL

_LITELLM_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "LITELLM_TELEMETRY_DISABLED": "true",
    # It would otherwise download each of these.
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
    "AIOHTTP_CONNECTOR_LIMIT": "4096",
    "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "4096",
}


def gateway(lab: Lab, backend: Process, **settings: Any) -> Process:
    return lab.gateway(backends=backend.url, **settings)


def _relay(lab: Lab, backend: Process) -> Process:
    return lab.module("cost.relay", backend.url)


def _litellm(lab: Lab, backend: Process, model: str = MODEL) -> Process:
    port = free_port()
    upstream = {"model": f"openai/{model}", "api_base": f"{backend.url}/v1", "api_key": KEY}
    settings = {
        "model_list": [{"model_name": model, "litellm_params": upstream}],
        "general_settings": {"master_key": KEY},
    }
    config = lab.write(f"litellm-{port}.yaml", orjson.dumps(settings))
    command = [installed("litellm"), "--config", config, "--host", "127.0.0.1", "--port", port]
    return lab.start("litellm", port, command, _LITELLM_ENVIRONMENT)


SUBJECTS: dict[str, Callable[[Lab, Process], Process]] = {
    "gateway": gateway,
    "relay": _relay,
    "nginx": nginx,
    "smg": smg,
    "litellm": _litellm,
}
EMBEDDERS: dict[str, Callable[[Lab, Process], Process]] = {
    "gateway": gateway,
    "litellm": partial(_litellm, model=vector_backend.MODEL),
}
