import pytest
from hypothesis import given, strategies as st

from dialoc.contrasts.edits import edits_between, first_differing_words
from dialoc.contrasts.typos import ever_more_typos

TEXTS = st.text("abAB .,'-时间é", max_size=14)


def words_at(a, b):
    spans = first_differing_words(a, b)
    return spans and (a[slice(*spans[0])], b[slice(*spans[1])])


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("A red truck.", "A red lorry.", ("truck", "lorry")),
        ("Så de kom.", "Så dei kom.", ("de", "dei")),
        ("Die Straße ist leer.", "Die Strasse ist leer.", ("Straße", "Strasse")),
        ("Ele é económico.", "Ele é econômico.", ("económico", "econômico")),
        ("他的时间", "他的時間", ("时间", "時間")),
        ('"Red color."', "“Red colour.”", None),
        ("Mr. Gray", "Mr Grey", None),
        ("the internet color", "the Internet colour", None),
        ("Not any more.", "Not anymore.", None),
        ("An e-mail came.", "An email came.", None),
        ("It don't.", "It don’t.", None),
        ("It is 1,000.", "It is 1.000.", None),
        ("A  red color.", "A red colour.", None),
        ("Is it ?", "Is it?", None),
        ("Så de kom.", "Sa\u030a dei kom.", None),
    ],
)
def test_a_choice_is_between_words_and_not_marks_spaces_or_case(a, b, expected):
    assert words_at(a, b) == expected


@pytest.mark.parametrize(
    ("choice", "cue", "is_shared"),
    [
        (("color", "colour"), ("The harbor is moldy.", "The harbour is mouldy."), True),
        (("color", "colour"), ("The harbour.", "The harbor."), True),
        (("color", "colour"), ("We realize it.", "We realise it."), False),
        (("de", "dei"), ("Han vet en ting.", "Han veit ein ting."), True),
        (("de", "dei"), ("Han ser ikke.", "Han ser ikkje."), False),
        (("center", "centre"), ("One meter of fiber.", "One metre of fibre."), True),
        (("wie", "Wia"), ("ob es regnet", "Wenns regnt"), True),
        (("truck", "lorry"), ("The elevator.", "The lift."), False),
    ],
)
def test_a_cue_shares_an_edit_where_letters_could_be_copied(choice, cue, is_shared):
    assert bool(edits_between(*choice) & edits_between(*cue)) == is_shared


@given(TEXTS, TEXTS)
def test_the_order_of_the_sides_changes_neither_the_words_nor_the_edits(a, b):
    assert edits_between(a, b) == edits_between(b, a)
    assert words_at(a, b) == (words_at(b, a) and words_at(b, a)[::-1])


@pytest.mark.parametrize("seed", range(20))
def test_typing_errors_fall_in_the_differing_words_and_never_make_the_other_side(seed):
    text, other = "The colour of it is grey.", "The color of it is gray."
    doses = ever_more_typos(text, other, seed)
    assert doses[0] == text and len(set(doses)) == len(doses) > 15
    assert all(dose.split()[:1] + dose.split()[2:5] == ["The", "of", "it", "is"] for dose in doses)
    assert "aa" not in ever_more_typos("aaa", "aa", seed)
