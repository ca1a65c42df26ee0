"""The claim `remedy works`, and the recommendation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure
from dialoc.results.findings import is_clear, p_text
from dialoc.results.frames import rows_of
from dialoc.results.sides import Sides
from dialoc.stats import FEWEST_UNITS, SIGNIFICANT

MOST_BITS = 1.05
UNCHANGED = "none"
_LAYERS = {"all": "all layers", "circuit": "the circuit's layers", "other": "layers outside the circuit"}
_NAMES = {
    "prompt": "an instruction",
    "examples": "example sentences",
    "bias": "a logit bias",
    "vector": "the route's direction",
    "heads": "the circuit's heads",
}
_STRENGTHS = {
    "prompt": "",
    "examples": " ({:g} of them)",
    "bias": " of {:g}",
    "vector": ", added at strength {:g}",
    "heads": ", scaled by {:g}",
    "lora": ", at strength {:g}",
}
_CONTROLS = {
    "prompt": "an instruction that names {a}",
    "examples": "the same sentences in {a}",
    "bias": "the unchanged model",
    "vector": "random directions",
    "heads": "random heads",
    "lora": "LoRA on the same sentences in {a}",
}
_FEW = f"a test needs {FEWEST_UNITS} distinct held-out choices of new words, and there are {{units}}"
_NUMBERS = (
    " On {row[choices]:.0f} held-out choices of new words, the model then picks that of {b} in {row[rate]:.0%}, "
    "against {unchanged[rate]:.0%} as it is"
)


def name_of(row: Any) -> str:
    return _NAMES.get(row["remedy"]) or f"LoRA in {_LAYERS[row['layers']]}"


def _in_full(row: pd.Series) -> str:
    return name_of(row) + ("" if pd.isna(row.strength) else _STRENGTHS[row.remedy].format(row.strength))


def outcome(row: pd.Series) -> tuple[bool | None, str]:
    """From a row of `tests`: whether the remedy works, and why not."""
    if row.left_out:
        return None, "{row[left_out]}"
    if row.units < FEWEST_UNITS:
        return None, _FEW
    if not row.training_bits_ratio <= MOST_BITS:
        return False, f"on the training pairs, every strength costs over {MOST_BITS - 1:.0%} more bits"
    if not (is_clear(row.p, Estimate.of(row, "gain"), 0) and row.rate > row.best_control_rate):
        return False, "it is not shown to beat both its control and the unchanged model"
    if not Estimate.of(row, "lift").low > 0:
        return False, "it is not shown to beat the unchanged model"
    if not row.bits_ratio <= MOST_BITS:
        return False, f"held-out text costs over {MOST_BITS - 1:.0%} more bits"
    return True, ""


def _numbers(row: pd.Series) -> str:
    if pd.isna(row.rate):
        return ""
    wording = _NUMBERS + (
        "" if row.remedy == "bias" else f" and {{row[control_rate]:.0%}} with {_CONTROLS[row.remedy]}"
    )
    wording += "." if pd.isna(row.p) else ": a gain of {estimate:.2f} over the control ({p})."
    return wording + " Text that both sides share costs {row[bits_ratio]:.2f} times the bits."


def marks_of(row: pd.Series, name: str) -> str:
    """Counted, since there can be too few for a share."""
    count = row[f"{name}_marks"]
    return f"{row[f'{name}_rate'] * count if count else 0:.0f} of {count:.0f}"


def _side_effects(row: pd.Series, unchanged: pd.Series, moved: pd.DataFrame) -> str:
    if pd.isna(row.after_a_rate):
        return ""
    wording = " After a sentence in {a} it picks the word of {b} in {row[after_a_rate]:.0%}, and did in "
    wording += "{unchanged[after_a_rate]:.0%}."
    if row.reply_marks > 0 or unchanged.reply_marks > 0:
        wording += f" In free text, {{b}} has {marks_of(row, 'reply')} marks, and had {marks_of(unchanged, 'reply')}."
        wording += f" Of the new words among them it has {marks_of(row, 'new_reply')}, and had "
        wording += f"{marks_of(unchanged, 'new_reply')}."
    if (moved["p"] < SIGNIFICANT).any():
        return wording + " Other words changed too, by their share of the replies: {moved}."
    return wording + " No other word is shown to have become more or less common." * bool(moved["p"].notna().any())


def _rates_in_words(told: Retelling) -> str:
    rates = told.rows("tests").set_index("recommended")["rate"]
    return f"{Estimate(rates[True]):.0%} of them, up from {Estimate(rates.iloc[0]):.0%}"


def _measure(told: Retelling) -> Measure:
    names = [name_of(row) for _, row in told.rows("tests").query("recommended").iterrows()]
    return Measure("Gain of the best remedy over its control, as a share of new words", "".join(names))


@claim(
    "remedy works",
    question=5,
    control="For each remedy: the unchanged model, and the same remedy toward the other variety or at random.",
    limit="That the model then writes the variety well. The test is at single choices between two words, and the cost "
    "is measured on these pairs' kind of text alone. The best of several rates is likely to be a little too high.",
    first_sums_up=True,
    brief="{model} can be made to pick new words in {b}",
    rank=0,
    in_numbers=_rates_in_words,
    measure=_measure,
)
def remedy_works(
    row: pd.Series, unchanged: pd.Series, changes: pd.DataFrame, sides: Sides, opening: str = "", **more: str
) -> Finding:
    """`opening` stands for the verdict's own, and may use `more`."""
    found, reason = outcome(row)
    verdicts = {
        True: "works",
        False: "is not shown to work: ",
        None: "is left out, and so untested: " if row.left_out else "is untested: ",
    }
    moved = changes[(changes["remedy"] == row.remedy) & (changes["layers"] == row.layers)]
    wording = opening or f"the remedy with {{name}}{',' * (',' in _in_full(row))} {verdicts[found]}{reason}."
    wording += _numbers(row) + _side_effects(row, unchanged, moved)
    if row.remedy == "bias" and row.has_word_list and not row.left_out:
        wording += " The bias also knows the word list, which may hold those new words."
    clear = moved[moved["p"] < SIGNIFICANT].itertuples()
    details = {"moved": ", ".join(f"“{each.word}” from {each.before:.0%} to {each.after:.0%}" for each in clear)}
    details |= {"name": _in_full(row), "a": sides.a, "b": sides.b, "p": p_text(row.p), "units": f"{row.units:.0f}"}
    control = _CONTROLS[row.remedy].format(a=sides.a), 0
    gain = Estimate.of(row, "gain")
    return verdict(row.contrast, wording, gain, found, control=control, row=row, unchanged=unchanged, **details, **more)


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _recommendation(tests: pd.DataFrame, unchanged: pd.Series, changes: pd.DataFrame, sides: Sides) -> Finding:
    outcomes = [outcome(row)[0] for _, row in tests.iterrows()]
    if True not in outcomes:
        tested = outcomes.count(False)
        if not tested:
            wording = f"whether a remedy works is untested: {'{reasons}' if tests['left_out'].all() else _FEW}."
            reasons = "; and ".join(tests["left_out"].unique())
            return remedy_works.untested(unchanged.contrast, wording, units=int(unchanged.units), reasons=reasons)
        wording = "no remedy is recommended: of the {tested} that were tested, none is shown to work."
        return remedy_works.untested(unchanged.contrast, wording, found=False, tested=tested)
    best = tests[tests["recommended"]].iloc[0]
    works = tests[tests["works"] & ~tests["recommended"]]
    rivals = [name_of(row) for _, row in works.iterrows() if not row.behind_p < SIGNIFICANT]
    opening = "to make the model write {b}, use {name}."
    opening += (
        " Its rate is the highest of the {count} remedies that work" if len(works) else " No other is shown to work"
    )
    opening += ", but is not shown to be above that of {rivals}." if rivals else "."
    return remedy_works(best, unchanged, changes, sides, opening, rivals=_listed(rivals), count=str(len(works) + 1))


def remedy_findings(table: Callable[[str], pd.DataFrame], sides: Mapping[str, Sides]) -> Iterator[Finding]:
    """For each contrast the recommendation, and then each remedy."""
    every_change = table("changes")
    for contrast, rows in table("tests").groupby("contrast", sort=False):
        (_, unchanged), tests = next(rows.iterrows()), rows[rows["remedy"] != UNCHANGED]
        beside = unchanged, rows_of(every_change, contrast), sides[str(contrast)]
        yield _recommendation(tests, *beside)
        yield from (remedy_works(row, *beside) for _, row in tests.iterrows())
