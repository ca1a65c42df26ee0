import pytest

from dialoc import registry


@pytest.fixture
def lengths(monkeypatch):
    """The small analysis, registered."""
    monkeypatch.setattr(registry, "MODULES", [*registry.MODULES, "tests.running.lengths"])
    from tests.running import lengths

    return lengths
