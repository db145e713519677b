import pytest

from tests.support.row_stores import Deployment, use_small_blocks


@pytest.fixture(autouse=True)
def small_blocks(request, monkeypatch):
    if "start_nodes" in request.fixturenames:
        request.getfixturevalue("start_nodes")  # it skips without the client
        use_small_blocks(monkeypatch)


@pytest.fixture
def deployed(tmp_path, store):
    return Deployment(tmp_path, store)


@pytest.fixture
def deployed_anywhere(tmp_path, any_store):
    return Deployment(tmp_path, any_store)
