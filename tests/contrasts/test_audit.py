from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from dialoc import load_contrast, load_corpus
from dialoc.contrasts import audit, normalise
from dialoc.contrasts.text import normalise_text, words
from dialoc.contrasts.typography import REMOVABLE
from tests.support import command, data


def flagged(result, problem):
    return result.problems[result.problems["problem"].str.contains(problem)]["row"].tolist()


def flores(a, b):
    return load_corpus("flores", [a, b], path=data("flores200_dataset.tar.gz"), split="dev").contrast(a, b)


def test_a_clean_set_raises_no_alarm_and_shows_its_marker_words(d1):
    result = audit(d1)
    assert result.problems.empty and not result.typography["gives_away"].any()
    assert {"ikkje", "eit"} < set(result.markers.query("side == 'b'")["word"])


def test_planted_faults_are_found(d1):
    pairs = list(d1)
    for row in range(20, 25):
        pairs[row] = replace(d1[row], text_b=d1[row + 1].text_b)
    pairs[40] = replace(d1[40], text_b=d1[40].text_a)
    pairs[50] = replace(d1[3], id="again")
    result = audit(d1.with_pairs(pairs))
    assert flagged(result, "misaligned") == [21, 22, 23, 24, 25]
    assert flagged(result, "identical") == [41] and flagged(result, "earlier pair") == [51]


def test_the_najdi_copies_and_the_moroccan_repeats():
    assert len(flagged(audit(flores("arb_Arab", "ars_Arab")), "identical")) == 668
    assert flagged(audit(flores("arb_Arab", "ary_Arab")), "earlier side b") == [609, 622]


def test_the_indonesian_quotes_are_reported_and_normalised_away(capsys):
    flores("ind", "zsm").save("x.jsonl")
    command("contrasts", "audit", "x.jsonl")
    assert (
        "begins with a straight quote, in Indonesian alone in 79 pairs, and in Malay alone in 0"
        in capsys.readouterr().out
    )
    command("contrasts", "import", "x.jsonl", "--normalise", "--out", "plain.jsonl")
    plain = load_contrast("plain.jsonl")
    assert not audit(plain).typography.query("removable")[["a", "b"]].any(axis=None)
    assert plain.provenance["steps"][-1]["pairs_changed"] > 79 and "CC BY-SA" in plain.provenance["licence"]


def test_words_keep_their_vowel_signs():
    assert words("আমি জানি, كَمْ") == ["আমি", "জানি", "كَمْ"]


def test_normalising_keeps_the_words(d1):
    assert normalise(d1) == d1


@given(st.text(st.sampled_from('ae\u0301 "«「‘他’–…\u00a0\u200f.,\t')))
def test_normalised_text_has_none_of_the_removable_features(text):
    plain = normalise_text(text)
    assert not [name for name, test in REMOVABLE.items() if test(plain)]
    assert normalise_text(plain) == plain


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        (lambda text: text.replace("e ", "' ", 1), "apostrophes"),
        (lambda text: text.replace(".", "۔"), "the character '۔'"),
        (lambda text: text.replace("o", "ø"), None),
        (lambda text: text.replace("e", "ə"), "the character 'ə'"),
    ],
)
def test_a_one_character_shortcut_is_flagged(change, feature, d1):
    changed = [(text, change(text) if feature or row % 5 == 0 else text) for row, text in enumerate(d1.texts_a)]
    found = audit(changed).typography.query("gives_away")["feature"].tolist()
    assert feature in found if feature else not found


def test_the_audit_says_when_it_cannot_find_misaligned_rows(d1):
    cyrillic = str.maketrans("abdefghijklmnoprstuvyæøå", "абдефгхийклмнопрстувыэёъ")
    distant = [(pair.text_a, pair.text_b.lower().translate(cyrillic)) for pair in d1]
    for untrusted in (distant, load_contrast("d2"), d1[:5]):
        assert "cannot be trusted" in " ".join(audit(untrusted).findings())
    assert "cannot be trusted" not in " ".join(audit(d1).findings())
    # The figure is that of rows which really are wrong.
    for pairs in (list(zip(d1.texts_a, d1.texts_b, strict=True)), distant):
        wrong = [(a, pairs[row - 37][1] if row % 10 == 0 else b) for row, (a, b) in enumerate(pairs)]
        caught = set(flagged(audit(wrong), "misaligned")) & set(range(1, 200, 10))
        assert len(caught) / 20 == pytest.approx(audit(pairs).planted_caught, abs=0.15)
