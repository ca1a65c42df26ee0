import pytest

import dialoc
from dialoc.decoupling import Task


@pytest.fixture(scope="session")
def task():
    return Task.of(dialoc.load_corpus("d1"), train_pairs=10, test_pairs=5)
