import gc
import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """A command collects garbage when it drops its model, and need not walk all the libraries each time."""
    gc.set_threshold(20_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def drawn_figures():
    return set()


@pytest.fixture(autouse=True)
def draft_figures(request, monkeypatch, drawn_figures):
    """Drawing is half of a small command's time. Most quick tests build every figure, but only a new kind is drawn."""
    from matplotlib.figure import Figure

    def draft(figure, path, format="png", **options):
        kind = format, tuple((axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes)
        figure.set_layout_engine("none")
        is_new = format == "png" and kind not in drawn_figures
        drawn_figures.add(kind)
        save(figure if is_new else Figure(figsize=(1, 1)), path, format=format, **options | {"dpi": 50})

    save = Figure.savefig
    is_slow = request.node.get_closest_marker("slow")
    if not is_slow and request.path.parent.name not in ("results", "contrasts", "circuits"):
        monkeypatch.setattr(Figure, "savefig", draft)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """No test reads or writes the user's cache or working folder."""
    monkeypatch.setenv("DIALOC_CACHE", str(tmp_path_factory.mktemp("cache")))
    if "DIALOC_TEST_DATA" in os.environ:
        monkeypatch.setenv("DIALOC_TEST_DATA", os.path.realpath(os.environ["DIALOC_TEST_DATA"]))
    monkeypatch.delenv("DIALOC_VARIETIES", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    from tests.support import save_model

    return save_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    from tests.support import save_model

    return save_model(tmp_path_factory.mktemp("models") / "other", "gpt2")


@pytest.fixture(scope="session")
def knowing(tmp_path_factory):
    """The folder of a model that has learnt the two varieties of a made-up language."""
    from placebos import language

    folder = tmp_path_factory.mktemp("models") / "knowing"
    language.trained_weights().save_pretrained(folder)
    language.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def d1():
    import dialoc

    return dialoc.load_contrast("d1")


@pytest.fixture(scope="session")
def httpserver_listen_address():
    return "127.0.0.1", 0


@pytest.fixture
def brief_outputs(monkeypatch):
    """A random model never ends a translation. For tests in which it does not matter what the model writes."""
    from dialoc.models import generation

    complete = generation.complete
    monkeypatch.setattr(
        generation, "complete", lambda *given, **options: complete(*given, **options | {"max_new_tokens": 5})
    )


@pytest.fixture
def trusted_probe(monkeypatch):
    """A random model's probe is often at chance. For tests in which it does not matter what the penalty is aimed at."""
    monkeypatch.setattr("dialoc.decoupling.probing._doubt", lambda probe, step: "")


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("dialoc.contrasts.sources.network.BACKOFF_SECONDS", 0)
