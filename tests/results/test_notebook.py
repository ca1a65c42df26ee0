import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import dialoc
from dialoc import Contrast, DialocError, behaviour, contrasts, decoupling, patching, probes, sae, steering
from dialoc.contrasts.reading import as_contrast
from dialoc.results import Estimate, load_run
from dialoc.results.findings import finding
from tests.support import command, twins

NAME = "$x^_$ <b>{0}"
COLUMNS = ["contrast", "claim", "outcome", "value", "low", "high", "control", "control_value", "sentence"]


def every_result(model, pairs):
    acts = dialoc.capture(model, pairs, tokens=True)
    texts = acts.data.texts_a + acts.data.texts_b
    coder = sae.train(model, texts, "blocks.1.hook_resid_post", "coder", sae.Recipe(width=16, k=2, epochs=1))
    yield acts
    for options in ({}, {"null": True}, {"component": "mlp"}, {"component": "head"}):
        yield patching.layer_sweep(model, pairs[:4], **options)
        yield patching.decision_sweep(model, pairs, **options)
    yield patching.position_map(model, ("Det koster $x^_$.", "Det kostar $x^_$."))
    yield from (probes.cosine(acts), probes.cka(acts), probes.logit_lens(model, acts), probes.linear_probe(acts))
    yield probes.ablate_heads(model, pairs[:6], heads=[(0, 0), (1, 1)])
    yield probes.screen_heads(model, pairs[:6], held_out=pairs[6:12], top=2)
    yield probes.geometry(acts)
    yield probes.codelengths(dialoc.capture(model, pairs, tokens=2, protocol="paper"), most_tokens=20)
    yield probes.fit_variational_probe(torch.randn(20, 2, 4), torch.arange(20) % 2, epochs=1)
    yield steering.sweep(model, pairs[:10], pairs[10:], layers=[1], strengths=[1], max_new_tokens=1)
    yield behaviour.replies(model, pairs, samples=2, max_new_tokens=1, cues=1)
    yield steering.remedies(model, pairs, remedy="bias", samples=2, max_new_tokens=1)
    yield from (sae.quality(model, coder, texts), sae.differences(model, coder, pairs))
    yield sae.read_features(model, coder, [pairs], [0, 1])
    yield decoupling.evaluate(None, decoupling.Task.of(dialoc.load_corpus("d1")[:20]))


@pytest.mark.parametrize("kind", ["contrast", "list", "frame"])
def test_every_analysis_takes_plain_pairs_and_its_result_plots_and_explains_itself(kind, d1):
    pyplot.close("all")  # those of earlier tests
    rows = [(pair.text_a, pair.text_b) for pair in d1[:16]]
    pairs = {"contrast": Contrast(NAME, rows), "list": rows, "frame": pd.DataFrame(rows, columns=["nob", "nno"])}[kind]
    for result in every_result(twins()[0], pairs):
        findings = result.findings()
        assert list(findings) == COLUMNS and (len(findings) or isinstance(result, dialoc.activations.Activations))
        assert set(findings["outcome"]) <= {"found", "not found", "untested"}
        if kind == "contrast":
            axes = Figure().subplots()
            assert result.plot(ax=axes) is axes and axes.has_data()
            axes.figure.savefig("figure.svg")
            page = result._repr_html_()
            assert "<img" in page and "<table" in page and "<b>" not in page
    assert not pyplot.get_fignums()
    audit = contrasts.audit(pairs)
    assert audit.plot(Figure().subplots()).has_data() and "<b>" not in audit._repr_html_()
    assert contrasts.normalise(pairs).texts_a == d1[:16].texts_a


def test_a_results_plot_and_findings_are_those_of_the_command(tiny, d1):
    command("patching", "--model", tiny, "--contrast", "d1", "--limit", 6, "--no-null", "--out", "run")
    run, model = load_run("run"), twins()[0]
    sweep = patching.layer_sweep(model, d1[:6])
    pd.testing.assert_frame_equal(sweep.findings(), run.findings())
    axes = sweep.plot()
    np.testing.assert_allclose(axes.lines[0].get_ydata(), run.table("curves")["mean"], atol=1e-4)
    patching.layer_sweep(model, d1[:6], null=True).plot(axes)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        "Bokmål vs Nynorsk",
        "Bokmål vs Nynorsk (null)",
    ]
    pyplot.close(axes.figure)
    assert run.findings()["sentence"][0] in run._repr_html_() and Path("run/findings.csv").exists()


def test_a_frame_is_read_as_its_file_would_be():
    frame = pd.DataFrame({"id": [7, 9], "Text B": ["Eg", None], "text_a": ["Jeg", "Hun"], "note": ["x", "y"]})
    frame.to_csv("pairs.csv", index=False)
    assert as_contrast(frame) == dialoc.load_contrast("pairs.csv")
    assert as_contrast(pd.DataFrame([("Jeg", "Eg")])) == as_contrast(zip(["Jeg"], ["Eg"], strict=True))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["ab", "cd"], "A pair is two strings"),
        ([("a", "b", "c")], "A pair is two strings"),
        ([{"text_a": "x", "text_b": "y"}], "A pair is two strings"),
        ([("a", None)], "A pair is two strings"),
        ("d1", "load_contrast"),
        ([], "no usable pair"),
        (pd.DataFrame({"x": ["a"], "y": ["b"], "z": ["c"]}), "two columns of text"),
    ],
)
def test_what_is_not_pairs_is_refused(pairs, message):
    with pytest.raises(DialocError, match=message):
        patching.layer_sweep(twins()[0], pairs)


def test_a_sentence_is_drawn_from_its_row():
    wording = "{estimate:.1f} against {control_value:.0f} in {place}; {layer:layer}"
    details = {"place": NAME, "layer": Estimate(3, 2, math.nan)}
    row = finding(NAME, "claim", wording, Estimate(0.5, -0.01, 1), control=("chance", 2), **details)
    assert row.sentence == f"{NAME}: 0.5 (0.0 to 1.0) against 2 in {NAME}; 3 (2 to never)" and row.outcome == "untested"
    assert [finding("", "", "", Estimate(), found=np.bool_(each)).outcome for each in (1, 0)] == ["found", "not found"]
