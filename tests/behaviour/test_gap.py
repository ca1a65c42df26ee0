import math
from os.path import commonprefix

import numpy as np
import pytest
import torch

import dialoc
from dialoc import Contrast, Pair, behaviour, hooks
from dialoc.contrasts.units import differing_words
from dialoc.cues.choices import cued_choices
from dialoc.results import load_run
from tests.support import BACKENDS, command, plain_logits, pretrained, refused, tokenizer, torch_hook, twins


def plain_margins(plain, contrast, cues):
    by_id, rows = {pair.id: pair for pair in contrast}, []
    for row in cues.itertuples():
        pair, cue = by_id[row.pair_id], by_id[row.cue_id]
        for lead in (cue.text_a, cue.text_b):
            a, b = tokenizer()([f"{lead} {pair.text_a}", f"{lead} {pair.text_b}"])["input_ids"]
            cut = len(commonprefix([a, b]))
            logits = plain_logits(plain, a[:cut])[-1]
            rows.append(float(logits[b[cut]] - logits[a[cut]]))
    return np.reshape(rows, (-1, 2))


def outcomes(result):
    return dict(result.findings()[["claim", "outcome"]].to_numpy())


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cued_choice_equals_a_plain_pass_for_each_case_also_under_hooks(backend, d1):
    (model, plain), vector = twins(backend=backend), torch.linspace(-2, 2, 32)
    cues = behaviour.gap(model, d1[:8], cues=3).cues
    assert len(cues) > 16 and cues[["m_a", "m_b"]].to_numpy() == pytest.approx(plain_margins(plain, d1, cues), abs=1e-4)
    with model.hooks(hooks.steer(vector, 1, positions="last")):
        steered = behaviour.gap(model, d1[:8], cues=1).cues
    with torch_hook(plain, 1, "resid", lambda x: x[:, -1].add_(vector)):
        assert steered[["m_a", "m_b"]].to_numpy() == pytest.approx(plain_margins(plain, d1, steered), abs=1e-4)


def test_a_cue_is_from_another_document_and_offers_nothing_to_copy():
    texts = [
        ("A red color.", "A red colour."),
        ("The center has colors.", "The centre has colours."),
        ("What color?", "What colour?"),
        ("It is gray.", "It is grey."),
        ("A flat tire.", "A flat tyre."),
        ("那个时候。", "那个時候。"),
        ("没有时间。", "没有時间。"),
    ]
    documents = ["", "", "", "news", "news", "", ""]
    pairs = Contrast("few", [Pair(*own, document=name) for own, name in zip(texts, documents, strict=True)])
    cases, _ = cued_choices(twins()[0], pairs, 9, 0)
    cues = {own.id: {case.cue.pair.id for case in cases if case.words.pair == own} for own in pairs}
    assert not cues["0"] & {"0", "1", "2"} and {"3", "4"} <= cues["0"] and "4" not in cues["3"] and "6" not in cues["5"]
    chinese = next(case for case in cases if (case.words.pair.id, case.cue.pair.id) == ("5", "3"))
    assert tokenizer().decode(chinese.after_b.context).startswith("It is grey.那个")


def test_swapping_a_pair_flips_its_shifts_and_the_order_of_the_file_changes_nothing(d1):
    model, swapped = twins()[0], {"1", "4", "5"}
    mixed = d1.with_pairs(pair.swapped() if pair.id in swapped else pair for pair in d1[:14][::-1])
    first, second = (behaviour.gap(model, own).cues.set_index(["pair_id", "cue_id"]) for own in (d1[:14], mixed))
    signs = [(-1) ** len(swapped & set(both)) for both in first.index]
    shifts = [own.eval("m_b - m_a").loc[first.index].to_numpy() for own in (first, second)]
    assert len(first) == len(second) and -1 in signs and shifts[0] * signs == pytest.approx(shifts[1], abs=1e-4)


def test_the_summaries_are_ratios_of_sums_and_means_of_shifts(d1):
    (model, plain), pairs = twins(), d1[:14]
    gap = behaviour.gap(model, pairs, cues=2)
    of_a, of_b = (-np.array(model.logprob(texts)) for texts in (pairs.texts_a, pairs.texts_b))
    tokens_a, tokens_b = (sum(map(len, model.tokenize(texts))) for texts in (pairs.texts_a, pairs.texts_b))
    expected = [of_b.sum() / of_a.sum(), tokens_b / tokens_a, np.mean(of_b > of_a)]
    assert gap.summary()[["bits_ratio", "tokens_ratio", "share"]].iloc[0].tolist() == pytest.approx(expected, abs=1e-5)
    shifts = np.diff(plain_margins(plain, pairs, gap.cues))
    expected = [shifts.mean(), np.mean(shifts > 0)]
    assert gap.preferences()[["gap", "share"]].iloc[0].tolist() == pytest.approx(expected, abs=1e-4)
    evened = gap.cues.query("not shares_edit").eval("m_b_evened - m_a_evened").mean()
    assert gap.findings()["value"].tolist() == pytest.approx([of_b.sum() / of_a.sum(), evened], abs=1e-4)


def test_the_costliest_words_carry_their_own_tokens_bits():
    model, plain = twins()
    pairs = [("Jeg vet ikke", "Jeg vet ikkje"), ("Hun ser ikke", "Hun ser ikkje"), ("Det er noe", "Det er noko")]
    gap = behaviour.gap(model, pairs)
    extra = [(model.logprob(a) - model.logprob(b)) / math.log(2) for a, b in pairs]
    words = gap.words.set_index("word_b")
    assert words.loc[["ikkje", "noko"], "extra_bits"].tolist() == pytest.approx([sum(extra[:2]), extra[2]], abs=1e-3)
    assert words.loc["ikkje", "times"] == 2 and gap.words["extra_bits"].is_monotonic_decreasing


def test_a_real_model_follows_british_spelling_but_not_a_paraphrase():
    model = pretrained("distilgpt2")
    spelling, d3 = (behaviour.gap(model, dialoc.load_contrast(name)[:16], cues=2) for name in ("spelling", "d3"))
    assert outcomes(spelling)["follows cue"] == "found" and spelling.preferences()["share"][0] > 0.9
    assert outcomes(d3)["follows cue"] == "not found"
    worth, not_worth = (own.findings()["sentence"][1] for own in (spelling, d3))
    assert "British English" in worth and "are worth running" in worth and "Try more pairs" in not_worth


def test_spelling_is_large_and_varied():
    spelling = dialoc.load_contrast("spelling")
    assert len(spelling) >= 120 and len({differing_words(p.text_a, p.text_b) for p in spelling}) >= 100
    assert len({tuple(text.split()[:3]) for text in spelling.texts_a}) > 0.9 * len(spelling)


def test_a_variety_must_cost_more_than_its_yardstick(d1):
    model = twins()[0]
    texts = list(enumerate(d1.texts_a[:14]))
    a_little, much = ([(f"Og {text}", f"{start}{n} {text}") for n, text in texts] for start in ("xq", "x q z q x"))
    assert outcomes(behaviour.gap(model, a_little))["costs more"] == "found"
    assert outcomes(behaviour.gap(model, much, yardstick=a_little))["costs more"] == "found"
    row = behaviour.gap(model, a_little, yardstick=much).findings().iloc[0]
    assert row.outcome == "not found" and row.control == "paraphrases" and row.control_value > row.value > 1
    cheaper = outcomes(behaviour.gap(model, Contrast("b", much).swapped()))
    assert (cheaper["costs more"], cheaper["costs less"]) == ("not found", "found")


def test_the_command_goes_on_past_what_it_cannot_test_and_compares_models(tiny, other_tiny, d1, capsys):
    Contrast("longer", [(text, f"{text[:-1]} i {n} dager.") for n, text in enumerate(d1.texts_a[:14])]).save(
        "longer.jsonl"
    )
    Contrast("=one", [("Jeg vet.", "Eg veit.")]).save("=one.jsonl")
    names = ["longer.jsonl", "=one.jsonl", "d1", "d3"]
    command("gap", "--model", tiny, other_tiny, "--contrast", *names, "--limit", 16, "--out", "run")
    run = load_run("run/tiny")
    assert list(run.table("gap"))[:8] == ["contrast", "pair_id"] + [
        f"{x}_{s}" for x in ("bits", "tokens", "bytes") for s in "ab"
    ]
    assert {"contrast", "pair_id", "cue_id", "m_a", "m_b"} <= set(run.table("cues"))
    findings = run.findings().set_index(["contrast", "claim"])
    assert set(findings.loc[["longer", "=one"], "outcome"]) == {"untested"}
    assert findings.loc["longer", "sentence"].str.contains("In 14 pairs the sides differ only in length").all()
    assert "untested" not in set(findings.loc["d1", "outcome"])
    assert findings.loc[("d1", "costs more"), "control_value"] == findings.loc[("d3", "costs more"), "value"]
    compared = load_run("run/comparison").findings()
    assert compared["outcome"].eq("untested").tolist() == [True] * 4 + [False] * 4
    assert "above 0" in refused(capsys, "gap", "--model", tiny, "--cues", 0)
