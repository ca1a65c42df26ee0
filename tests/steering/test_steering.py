from os.path import commonprefix

import numpy as np
import pytest
import torch
from scipy.stats import binom, binomtest

import dialoc
from dialoc import DialocError, probes, steering
from dialoc.results import load_run
from dialoc.steering.tables import UNSTEERED, chosen_setting
from tests.support import command, plain_logits, pretrained, refused, tokenizer, torch_hook, twins


def test_the_measures_equal_plain_pytorch_and_strength_zero_is_no_steering(d1):
    model, plain = twins()
    train, test = d1[:24].split()
    result = steering.sweep(model, train, test, layers=[1], strengths=[0, 2], max_new_tokens=3)
    table, vector = (
        result.table.set_index(["direction", "strength"]),
        probes.direction(dialoc.capture(model, train), 1).vector,
    )

    def losses(text):
        ids = tokenizer()(text)["input_ids"]
        return -plain_logits(plain, ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    with torch_hook(plain, 1, "resid", lambda x: x.add_(2 * vector)):
        a, b = ([losses(text) for text in texts] for texts in (test.texts_a, test.texts_b))
    row = table.loc["variety", 2]
    assert row["preference"] == pytest.approx(
        np.mean([x.mean() - y.mean() for x, y in zip(a, b, strict=True)]), abs=1e-4
    )
    assert row["perplexity"] == pytest.approx(float(torch.cat(a + b).mean().exp()), rel=1e-3)
    assert table.loc["variety", 0][["preference_shift", "perplexity_ratio", "lead_p"]].tolist() == [0, 1, 1]
    with pytest.raises(DialocError, match="in both the training and the test pairs"):
        steering.sweep(model, d1[:10], d1[5:15])


@pytest.mark.slow
def test_a_real_model_is_steered_to_english_more_than_by_a_random_direction():
    parts = dialoc.load_contrast("d2")[:24].split()
    table = steering.sweep(
        pretrained("distilgpt2"), *parts, layers=[3], strengths=[1], max_new_tokens=8, erase=False
    ).table
    plain, steered, random = (row for _, row in table.iterrows())
    assert steered["lead_low"] > 0 and steered["target_rate"] > max(plain["target_rate"], random["target_rate"])


def test_the_setting_is_chosen_on_training_pairs_by_its_lead_among_those_that_stay_fluent():
    def chosen(*settings):
        """Each setting is its shift, its random twin's, and its rise in loss."""
        raws = {UNSTEERED: {"training": {"m": 0, "loss_b": 0}}}
        for strength, (shift, twin, loss) in enumerate(settings):
            raws["variety", 1, strength] = {"training": {"m": shift, "loss_b": loss}}
            raws["random", 1, strength] = {"training": {"m": twin, "loss_b": 0}}
        return chosen_setting(raws)[2]

    assert chosen((1, 0, 0.1), (2, 0, 0.5), (9, 0, 3)) == 1
    assert chosen((1, 0, 0.1), (2, 1.5, 0.1)) == chosen((1, 0, 2), (9, 0, 3)) == 0


def test_the_shift_at_held_out_choices_equals_plain_pytorch(d1):
    (model, plain), train = (
        twins(),
        d1.with_pairs([d1[0]] + [dialoc.Pair(f"Ja {n}", f"Ja {n} da", f"x{n}") for n in range(5)]),
    )
    test = [(f"Det er {word} her.", f"Det er {other} her.") for word, other in zip("abcde", "uvwxy", strict=True)]
    result = steering.sweep(model, train, test, layers=[1], strengths=[2], max_new_tokens=1, erase=False)

    def m(pair):
        a, b = tokenizer()([f"{d1[0].text_a} {text}" for text in pair])["input_ids"]
        cut = len(commonprefix([a, b]))
        logits = plain_logits(plain, a[:cut])[-1]
        return float(logits[b[cut]] - logits[a[cut]])

    with torch_hook(plain, 1, "resid", lambda x: x.add_(2 * result.directions[1].vector)):
        steered = np.mean(list(map(m, test)))
    assert result.table["choice_shift"][1] == pytest.approx(steered - np.mean(list(map(m, test))), abs=1e-4)
    assert result.findings()["outcome"].tolist() == ["untested"] * 3


def test_the_command_saves_samples_and_directions(tiny, other_tiny, capsys):
    flags = ["--contrast", "d1", "--limit", 20, "--layers", 1, "--strengths", 1, "--max-new-tokens", 2]
    command("steering", "--model", tiny, other_tiny, *flags, "--out", "run")
    run = load_run("run/tiny")
    assert run.table("steering")["direction"].tolist() == ["none", "variety", "random", "erased", "erased-random"]
    assert len(run.table("samples")) == 5 * 8
    assert probes.Direction.load("run/tiny/directions/d1-layer-1.safetensors").layer == 1
    table = run.table("steering")
    hits = run.table("samples").query("side == 'a'").groupby("direction", sort=False)["in_target"].sum()
    for row, count in zip(table.itertuples(), hits, strict=True):
        wilson = binomtest(count, 5).proportion_ci(method="wilson")
        assert row.target_rate == pytest.approx(count / 5)
        # Five pairs resample in fifths, and the interval is the wider of that and Wilson's.
        low, high = binom.ppf([0.025, 0.975], 5, count / 5) / 5
        assert (row.target_rate_low, row.target_rate_high) == pytest.approx(
            (min(low, wilson.low), max(high, wilson.high))
        )
    assert "at least 5 pairs" in refused(capsys, "steering", "--model", tiny, "--limit", 8)
