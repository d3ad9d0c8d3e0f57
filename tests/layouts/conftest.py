import pytest
from scripts import Checker


@pytest.fixture(scope="module")
def checker():
    with Checker() as workers:
        yield workers
