"""A body read as the gateway reads it, for tests that call the code directly."""

from gateway.api.openai.chat import ChatWire
from gateway.config.settings import Settings
from gateway.telemetry.report import Report


def chat_request(body):
    return ChatWire(body, Settings(), Report("id", "POST", "/v1/chat/completions", 0)).request
