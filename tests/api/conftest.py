import pytest

from tests.support.backends.engines import ENGINES, every_engine
from tests.support.served import PLAIN, serve_many
from tests.support.wires import serve_agents


@pytest.fixture(scope="session")
def engines():
    with serve_many(every_engine(), **PLAIN) as fleet:
        yield fleet


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def served(engines, engine):
    """Each engine in turn, with no cache and no retries."""
    return engines[engine]


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def for_agents():
    with serve_agents() as fleet:
        yield fleet


@pytest.fixture
def coder(for_agents):
    """A model that thinks and calls tools, with a large context."""
    return for_agents["coder"]
