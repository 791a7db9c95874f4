import pytest

from tests.ranks.pool import RankPool


@pytest.fixture(scope="package")
def ranks():
    pool = RankPool()
    yield pool
    pool.stop()
