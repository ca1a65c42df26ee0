import dialoc
from dialoc.steering.evidence import Evidence, marker_words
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
    assert Evidence(spelling.texts_a, spelling.texts_b).verdicts(list(verdicts)).tolist() == list(verdicts.values())


def test_a_free_translations_chance_words_are_no_markers():
    brazil, portugal = (
        data("ntrex", f"newstest2019-ref.{code}.txt").read_text(encoding="utf-8").splitlines()[:300]
        for code in ("por-BR", "por")
    )
    of_brazil, of_portugal = marker_words(brazil, portugal)
    one_sided = set(" ".join(portugal).lower().split()) - set(" ".join(brazil).lower().split())
    assert 0 < len(of_portugal) < len(one_sided) / 20 and not of_brazil & of_portugal
