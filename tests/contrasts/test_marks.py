import codecs
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from placebos import language

import dialoc
from dialoc.contrasts.marks import Marks, marker_words, try_counter
from dialoc.contrasts.typos import with_typos
from dialoc.contrasts.word_lists import WordList, as_word_list
from tests.support import data


def test_a_continuation_counts_for_a_side_only_with_evidence_of_it():
    spelling = dialoc.load_contrast("spelling")
    verdicts = {
        "and her favourite colour was blue": "b",
        "near the center of the harbor": "a",
        "and we were there for four hours with your sister": "undecided",
        "a gray colour": "undecided",
        "the colour the colour the colour the colour": "broken",
        "= {1: [0, 0], 2: []} # colour": "broken",
        "col\ufffdour of it": "broken",
        "": "broken",
    }
    assert Marks.fit(spelling).verdicts(list(verdicts)).tolist() == list(verdicts.values())


def test_a_free_translations_chance_words_are_no_markers():
    brazil, portugal = (
        data("ntrex", f"newstest2019-ref.{code}.txt").read_text(encoding="utf-8").splitlines()[:300]
        for code in ("por-BR", "por")
    )
    of_brazil, of_portugal = marker_words(brazil, portugal)
    one_sided = set(" ".join(portugal).lower().split()) - set(" ".join(brazil).lower().split())
    assert 0 < len(of_portugal) < len(one_sided) / 20 and not of_brazil & of_portugal


def test_a_mark_counts_once_and_not_if_it_could_be_copied():
    marks = Marks({"color", "gas station"}, {"colour", "colours", "grey", "petrol station"})
    text = "Grey, grey colours at the Petrol Station, and gas."
    assert marks.found(text) == ([], ["colours", "grey", "petrol station"])
    assert marks.found(text, {"colour", "station"}) == ([], ["grey", "petrol station"])


def test_the_pairs_say_which_column_of_a_list_is_which_side():
    spelling, rows = dialoc.load_contrast("spelling"), [("color", "colour"), ("fetal", "foetal"), ("the", "thé")]
    marks = Marks.fit(spelling, as_word_list(rows))
    assert marks == Marks.fit(spelling, as_word_list([row[::-1] for row in rows]))
    assert "fetal" in marks.of_a and "foetal" in marks.of_b and "the" not in marks.of_a


def test_the_counter_sees_varieties_and_is_blind_to_swapped_sides_typing_errors_and_paraphrases(d1):
    spelling, random = dialoc.load_contrast("spelling"), np.random.default_rng(0)
    mistyped = dialoc.Contrast("typos", [(pair.text_a, with_typos(pair.text_a, pair.text_b, 1)) for pair in d1])
    assert all(try_counter(pairs, None, 0).sees for pairs in (spelling, d1))
    blind = [language.swapped_at_random(random, spelling), mistyped, dialoc.load_contrast("d3")]
    assert not any(try_counter(pairs, None, 0).sees for pairs in blind)


def test_varcon_lets_the_counter_see_most_british_sentences():
    check = try_counter(dialoc.load_contrast("spelling"), as_word_list(data("varcon", "spellings.csv")), 0)
    assert check.seen_in_b > 0.85 and check.seen_in_typos < 0.1


LISTS = {
    "plain.csv": b"us,uk\ncolor,colour\ngray,grey\n",
    "bare.tsv": b"color\tcolour\ngray\tgrey",
    "excel.csv": codecs.BOM_UTF8 + b"us;uk;note\r\ncolor ; colour;x\r\n\r\ngray;grey;y\r\n",
    "numbered.csv": b"id,us,uk\n1,color,colour\n2,gray,grey\n",
    "several.csv": b'us,uk\n"color, gray",colour/grey\n',
}


@pytest.mark.parametrize("name", LISTS)
def test_a_word_list_is_read_as_people_save_it(name):
    Path(name).write_bytes(LISTS[name])
    first, second = (set(column) - {"us", "uk"} for column in as_word_list(name))
    assert (first, second) == ({"color", "gray"}, {"colour", "grey"})


def test_a_frame_is_a_word_list_and_sentences_are_not():
    frame = pd.DataFrame({"us": ["color"], "uk": ["colour"], "note": ["x"]})
    assert as_word_list(frame) == WordList(("color",), ("colour",))
    with pytest.raises(dialoc.DialocError, match="words or short phrases"):
        as_word_list([("It was a very gray day by the sea", "It was a very grey day by the sea")])
