import uvloop

from tests.support.programs import IN_CI

if IN_CI:  # elsewhere, the tests of grammars skip what these would compile
    import interegular  # noqa: F401
    import llguidance  # noqa: F401


def pytest_asyncio_loop_factories(config, item):
    """The gateway's own loop, whose transports are stricter than asyncio's."""
    return {"uvloop": uvloop.new_event_loop}
