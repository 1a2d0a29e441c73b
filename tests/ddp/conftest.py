import pytest

from tests.ddp.ranks import gloo_ranks


@pytest.fixture(scope="package")
def on_all(tmp_path_factory):
    with gloo_ranks(5, tmp_path_factory.mktemp("ranks")) as call:
        yield call
