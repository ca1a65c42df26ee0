from pathlib import Path

import pandas as pd
import pytest

import dialoc
from dialoc.results import load_run
from tests.support import command, refused, save_model


def test_probes_say_whether_they_beat_the_surface_and_a_second_run_makes_no_pass(tiny, other_tiny, capsys, monkeypatch):
    base = ["probes", "--limit", 30, "--contrast", "d1", "--transfer-to", "d2"]
    command(*base, "--model", tiny, other_tiny, "--out", "first")
    assert "is not shown to tell Bokmål from Nynorsk better than the best control" in capsys.readouterr().out
    table = load_run("first/tiny").table("probes")
    assert list(table) == ["contrast", "layer", "metric", "value", "low", "high", "units"]
    assert {"cosine", "cka", "top1", "jaccard10", "js", "accuracy", "accuracy_embeddings"} < set(table["metric"])
    assert len(load_run("first/comparison").table("comparison")) == 2 * len(table)
    monkeypatch.setattr(dialoc.HookedModel, "run", None)
    command(*base, "--model", tiny, "--out", "second")
    pd.testing.assert_frame_equal(load_run("second").table("probes"), table)


@pytest.mark.parametrize(("flags", "exact"), [(["--top", 2], 2), (["--protocol", "paper", "--layers", 1, 3], 8)])
def test_heads(flags, exact, tiny, other_tiny, capsys):
    command("heads", "--model", tiny, other_tiny, "--limit", 12, "--contrast", "d1", "d2", "--out", "run", *flags)
    table = load_run("run/tiny").table("heads")
    assert list(table)[:6] == ["contrast", "layer", "head", "method", "delta_accuracy", "delta_margin"]
    assert (table["method"] == "exact").sum() == 2 * exact
    assert "where chance gives" in capsys.readouterr().out and Path("run/comparison/comparison.png").exists()


def test_geometry(tiny, other_tiny, d1):
    columns = {"nno": d1.texts_b, "nob": d1.texts_a, "$copy$": d1.texts_a, "eng": dialoc.load_contrast("d2").texts_b}
    pd.DataFrame(columns).to_csv("corpus.csv", index=False)
    Path("scores.csv").write_text("Variety;chrF\nnno;61,5\n$copy$;100\neng;12\n")
    base = ["geometry", "--corpus", "corpus.csv", "--limit", 40, "--scores", "scores.csv", "--probe-tokens"]
    command(*base, 100, "--model", tiny, "--out", "first", "--protocol", "paper")
    run = load_run("first")
    distance = run.table("distances").groupby("variety")["l2"].mean()
    assert run.record["anchor"] == "nob" and 0 == distance["$copy$"] < distance["nno"] < distance["eng"]
    assert (run.table("correlations")["r"] < 0).all() and len(run.table("codelengths")) == 6
    command(*base, 0, "--model", other_tiny, "--out", "second")
    command("compare", "first", "second", "--out", "both")
    assert any("protocol" in flag for flag in load_run("both").record["differences"])


def test_bad_input_is_refused_before_any_weights_load(tiny, capsys, monkeypatch):
    monkeypatch.setattr("dialoc.running.context.Context.model", None)
    for arguments, message in [
        (["probes", "--limit", 4], "at least 5 pairs"),
        (["heads", "--layers", 4], "Layer 4 is out of range"),
        (["heads", "--method", "exact", "--heads", 9], "Head 9 is out of range"),
        (["geometry", "--anchor", "nnoo"], "Did you mean 'nno'"),
    ]:
        assert message in refused(capsys, *arguments, "--model", tiny)


def test_compare_says_when_a_mean_drops_a_bos_in_one_model_and_a_word_in_another(tiny, capsys):
    with_bos = save_model(Path("with-bos"), template="<|endoftext|> $A")
    base = ["geometry", "--limit", 4, "--probe-tokens", 0, "--model", tiny, with_bos]
    command(*base)
    assert "a BOS token in with-bos but the start of the text in tiny" in capsys.readouterr().out
    command(*base, "--protocol", "paper")
    assert "BOS" not in capsys.readouterr().out
