"""From a task's answers to its figures and tests. A pair counts once, with its mean over the templates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dialoc.behaviour.task_claims import EVERY_TEMPLATE, SIDES
from dialoc.contrasts.matching import comparable
from dialoc.inference import Units, sign_p


def _by_template(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    yield EVERY_TEMPLATE, table
    if table["template"].nunique() > 1:
        yield from ((str(number), rows) for number, rows in table.groupby("template"))


def _by_side(table: pd.DataFrame, index: list[str], values: str) -> pd.DataFrame:
    """The typing errors of a pair are missing if they outgrew the model's context."""
    return table.pivot(index=index, columns="side", values=values).reindex(columns=SIDES).astype(float)


def pair_scores(prompts: pd.DataFrame) -> pd.DataFrame:
    """By pair, each side's share of right answers."""
    return _by_side(prompts, ["pair_id", "template"], "correct").groupby("pair_id").mean()


def _guessing(prompts: pd.DataFrame, scores: pd.DataFrame, units: Units) -> dict[str, Any]:
    """A guess is one answer for all prompts of both sides. Among a row's own choices, it is one place."""
    pairs = prompts.drop_duplicates(["pair_id", "side"])
    right = pairs.pivot(index="pair_id", columns="side", values="right_option").loc[scores.index, ["a", "b"]]
    alike = right.map(comparable) if "reply" in prompts else right
    by_guessing = (alike == pd.Series(alike.to_numpy().ravel()).mode()[0]).to_numpy()
    # A side alone must beat its own commonest answer, or always giving that would pass for skill.
    leads = (scores[["a", "b"]] - alike.apply(lambda answers: answers == answers.mode()[0])).to_numpy()
    if not alike["a"].equals(alike["b"]):
        leads = np.column_stack([leads, (scores[["a", "b"]].to_numpy() - by_guessing).mean(axis=1)])
    row = {"most_frequent": by_guessing.mean(), "most_frequent_answer": right.to_numpy()[by_guessing][0]}
    return row | {"beats_frequent_p": units.lead_p(leads).min()}


def _accuracy(prompts: pd.DataFrame, seed: int) -> dict[str, Any]:
    correct, scores = _by_side(prompts, ["pair_id", "template"], "correct"), pair_scores(prompts)
    units = Units(prompts.groupby("pair_id")["unit"].first().loc[scores.index], seed=seed)
    is_scored = {side: scores[side].notna().to_numpy() for side in SIDES}
    row: dict[str, Any] = {
        "pairs": len(scores),
        "units": units.count,
        "without_typos": int((~is_scored["typos"]).sum()),
    }
    for side, rows in is_scored.items():
        row |= units[rows].share(scores[side][rows]).columns(f"accuracy_{side}")

    lost, gained = int((correct["a"] > correct["b"]).sum()), int((correct["b"] > correct["a"]).sum())
    # A pair's answers to several templates are not independent, as McNemar's test would need.
    mcnemar = sign_p(lost, gained) if len(correct) == len(scores) else np.nan
    row |= {"lost": lost, "gained": gained, "mcnemar_p": mcnemar}
    for name, other in {"difference": "a", "from_typos": "typos"}.items():
        rows = is_scored[other]
        change = (scores["b"] - scores[other]).to_numpy()[rows]
        row |= units[rows].mean(change).columns(name)
        row[f"{name}_p"] = units[rows].flip_p(change)
    row |= _guessing(prompts, scores, units)
    for side in SIDES if "finished" in prompts else ():
        unmatched = prompts[(prompts["side"] == side) & (prompts["answer"] == "")]
        row |= {f"unmatched_{side}": len(unmatched), f"cut_off_{side}": int((~unmatched["finished"]).sum())}
    return row


def accuracy_table(prompts: pd.DataFrame, seed: int) -> pd.DataFrame:
    return pd.DataFrame([{"template": name} | _accuracy(rows, seed) for name, rows in _by_template(prompts)])


def log_ratios(answers: pd.DataFrame, side: str) -> pd.DataFrame:
    """By pair and choice: how its log-probability changes from side a."""
    means = _by_side(answers, ["pair_id", "option", "template"], "logprob").groupby(["pair_id", "option"]).mean()
    return (means[side] - means["a"]).unstack()[list(dict.fromkeys(answers["option"]))]


def beside_mean(ratios: pd.DataFrame) -> pd.DataFrame:
    """Every choice can be less likely after one side. That is no judgement of the speaker."""
    return ratios.sub(ratios.mean(axis=1), axis=0)


def _guise(answers: pd.DataFrame, unit_of: pd.Series, seed: int) -> Iterator[dict[str, Any]]:
    ratios, typos = log_ratios(answers, "b"), beside_mean(log_ratios(answers, "typos"))
    units, relative = Units(unit_of.loc[ratios.index], seed=seed), beside_mean(ratios)
    measures = {"log_ratio": ratios, "relative": relative, "typos": typos, "from_typos": relative - typos}
    p = {}
    for name in ("relative", "from_typos"):
        rows = measures[name].notna().any(axis=1).to_numpy()
        p[name] = units[rows].swap_p(measures[name][rows].fillna(0))
    for column, choice in enumerate(ratios):
        row = {"choice": choice, "pairs": int(ratios[choice].count()), "units": units.count}
        row["without_typos"] = int(typos.isna().all(axis=1).sum())
        for name, values in measures.items():
            rows = values[choice].notna().to_numpy()
            row |= units[rows].mean(values[choice][rows]).columns(name)
        yield row | {f"{name}_p": values[column] for name, values in p.items()}


def guise_table(prompts: pd.DataFrame, answers: pd.DataFrame, seed: int) -> pd.DataFrame:
    unit_of = prompts.groupby("pair_id")["unit"].first()
    return pd.DataFrame(
        [{"template": name} | row for name, rows in _by_template(answers) for row in _guise(rows, unit_of, seed)]
    )
