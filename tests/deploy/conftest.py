import shutil

import pytest

from tests.deploy.cluster import run_cluster
from tests.deploy.image import build
from tests.support.backends.tgi import Tgi
from tests.support.model import tiny_model


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    with build(tmp_path_factory.mktemp("image")) as image:
        yield image


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def tokenizer(tmp_path):
    """Mounts that put the backend's tokenizer files at /tokenizer."""
    folder = shutil.copytree(tiny_model().folder, tmp_path / "tokenizer")
    folder.chmod(0o755)
    return {"/tokenizer": folder}


@pytest.fixture
def tgi():
    with Tgi(info={"model_id": "/tokenizer"}) as backend:
        yield backend
