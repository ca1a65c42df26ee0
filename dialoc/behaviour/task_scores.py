"""From a task's answers to its figures and tests. A pair counts once, with its mean over the templates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dialoc.behaviour.answering import comparable
from dialoc.behaviour.task_claims import EVERY_TEMPLATE, SIDES
from dialoc.inference import Units, sign_p


def _by_template(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    yield EVERY_TEMPLATE, table
    if table["template"].nunique() > 1:
        yield from ((str(number), rows) for number, rows in table.groupby("template"))


def _accuracy(prompts: pd.DataFrame, seed: int) -> dict[str, Any]:
    correct = prompts.pivot(index=["pair_id", "template"], columns="side", values="correct")
    scores = correct.groupby("pair_id").mean()
    pairs = prompts.drop_duplicates(["pair_id", "side"])
    right = pairs.pivot(index="pair_id", columns="side", values="right").loc[scores.index]
    units = Units(pairs.groupby("pair_id")["unit"].first().loc[scores.index], seed=seed)
    row: dict[str, Any] = {"pairs": len(scores), "units": units.count}
    for side in SIDES:
        row |= units.share(scores[side]).columns(f"accuracy_{side}")

    lost, gained = int((correct["a"] & ~correct["b"]).sum()), int((correct["b"] & ~correct["a"]).sum())
    # A pair's answers to several templates are not independent, as McNemar's test would need.
    mcnemar = sign_p(lost, gained) if len(correct) == len(scores) else np.nan
    row |= {"lost": lost, "gained": gained, "mcnemar_p": mcnemar}
    for name, other in {"difference": "a", "from_typos": "typos"}.items():
        change = (scores["b"] - scores[other]).to_numpy()
        row |= units.mean(change).columns(name)
        row[f"{name}_p"] = units.flip_p(change)

    alike = right.map(comparable) if "reply" in prompts else right
    by_guessing = alike[["a", "b"]].apply(lambda answers: answers == answers.mode()[0])
    leads = (scores[["a", "b"]] - by_guessing).to_numpy()
    row |= {"most_frequent": by_guessing.mean().max(), "most_frequent_answer": right["a"][by_guessing["a"]].iloc[0]}
    row["beats_frequent_p"] = units.lead_p(leads).min()
    for side in SIDES if "finished" in prompts else ():
        unmatched = prompts[(prompts["side"] == side) & (prompts["answer"] == "")]
        row |= {f"unmatched_{side}": len(unmatched), f"cut_off_{side}": int((~unmatched["finished"]).sum())}
    return row


def accuracy_table(prompts: pd.DataFrame, seed: int) -> pd.DataFrame:
    return pd.DataFrame([{"template": name} | _accuracy(rows, seed) for name, rows in _by_template(prompts)])


def _guise(answers: pd.DataFrame, unit_of: pd.Series, seed: int) -> Iterator[dict[str, Any]]:
    choices = list(dict.fromkeys(answers["choice"]))
    means = answers.pivot_table(index="pair_id", columns=["side", "choice"], values="logprob")
    units = Units(unit_of.loc[means.index], seed=seed)
    ratios, of_typos = ((means[side] - means["a"])[choices].to_numpy() for side in ("b", "typos"))
    # Every choice can be less likely after one side. That is no judgement of the speaker.
    relative, typos = (changes - changes.mean(axis=1, keepdims=True) for changes in (ratios, of_typos))
    p, typos_p = units.swap_p(relative), units.swap_p(relative - typos)
    for column, choice in enumerate(choices):
        row = {"choice": choice, "pairs": len(means), "units": units.count}
        measures = {"log_ratio": ratios, "relative": relative, "typos": typos, "from_typos": relative - typos}
        for name, values in measures.items():
            row |= units.mean(values[:, column]).columns(name)
        yield row | {"relative_p": p[column], "from_typos_p": typos_p[column]}


def guise_table(prompts: pd.DataFrame, answers: pd.DataFrame, seed: int) -> pd.DataFrame:
    unit_of = prompts.groupby("pair_id")["unit"].first()
    return pd.DataFrame(
        [{"template": name} | row for name, rows in _by_template(answers) for row in _guise(rows, unit_of, seed)]
    )
