import uvloop


def pytest_asyncio_loop_factories(config, item):
    """The gateway's own loop, whose transports are stricter than asyncio's."""
    return {"uvloop": uvloop.new_event_loop}
