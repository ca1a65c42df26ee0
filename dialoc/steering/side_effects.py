"""What a remedy does beside its rate at new choices: at known words, after a cue, and in free text."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dialoc import work
from dialoc.behaviour.reply_counts import share_of_marks
from dialoc.contrasts.marks import Marks, is_broken
from dialoc.contrasts.text import words
from dialoc.inference import Units
from dialoc.steering.bench import Bench
from dialoc.steering.ladder import Rung, kept_steps, labels_of, rate_of
from dialoc.steering.remedy import Remedy

REPLIES = ["remedy", "layers", "prompt", "reply", "marks_a", "marks_b", "new_a", "new_b", "broken", "unit"]
CHANGES = ["remedy", "layers", "word", "before", "after", "p"]
_WORDS_LISTED, _FEWEST_REPLIES = 5, 3


class SideEffects(NamedTuple):
    row: dict[str, Any]
    replies: pd.DataFrame


@dataclass
class Observer:
    bench: Bench
    marks: Marks
    counter_sees: bool
    samples: int
    new_tokens: int

    @cached_property
    def _starts(self) -> pd.DataFrame:
        rows = [(facing.start.strip(), facing.unit) for facing in self.bench.starts(self.samples)]
        return pd.DataFrame(rows, columns=["prompt", "unit"])

    def _counted(self, remedy: Remedy, texts: list[str], leads: str) -> pd.DataFrame:
        """`leads` has both sides' words, so that leaving out what could be copied favours neither."""
        rows = []
        for (prompt, unit), text in zip(self._starts.to_numpy(), texts, strict=True):
            found = self.marks.found(text, {*words(prompt), *words(leads)})
            new = [sum(map(self.bench.is_new, side)) for side in found]
            rows.append((*labels_of(remedy).values(), prompt, text, *map(len, found), *new, is_broken(text), unit))
        return pd.DataFrame(rows, columns=REPLIES)

    def _shares(self, replies: pd.DataFrame, of_control: pd.DataFrame) -> dict[str, Any]:
        new = replies.assign(marks_a=replies["new_a"], marks_b=replies["new_b"])
        row: dict[str, Any] = {"broken": replies["broken"].astype(float).mean()}
        for name, counted in {"reply": replies, "new_reply": new, "control_reply": of_control}.items():
            trusted = counted if self.counter_sees else counted[:0]
            row |= share_of_marks(trusted).columns(f"{name}_rate")
            row[f"{name}_marks"] = int(trusted[["marks_a", "marks_b"]].to_numpy().sum())
        return row

    def observe(self, rung: Rung) -> SideEffects:
        """The control is a remedy's first, or the unchanged model."""
        bench, both = self.bench, [rung.remedy, *rung.controls[:1]]

        def observed(number: int) -> work.Step:
            remedy = both[number]
            with remedy.applied(bench.model):
                found: dict[str, Any] = {"replies": bench.replies(remedy.lead, self.samples, self.new_tokens)}
                if remedy is rung.remedy:
                    leads = bench.after_cues(remedy.lead) | {"seen": bench.leads(bench.seen_choices, remedy.lead)}
                    found["rates"] = {f"{name}_rate": rate_of(values) for name, values in leads.items()}
            return work.as_step(found)

        steps = list(map(work.from_step, kept_steps(bench, "Writing after", rung.remedy, range(len(both)), observed)))
        leads = " ".join(remedy.lead for remedy in both)
        replies, *controls = (
            self._counted(remedy, step["replies"], leads) for remedy, step in zip(both, steps, strict=True)
        )
        return SideEffects(steps[0]["rates"] | self._shares(replies, controls[0] if controls else replies[:0]), replies)

    def changes(self, before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
        """The words, other than marks, whose share of the replies moved most. Each p allows for the search."""
        marked = {word for mark in self.marks.of_a | self.marks.of_b for word in mark.split()}
        by_reply = [[set(words(text)) - marked for text in replies["reply"]] for replies in (before, after)]
        uses = Counter(word for replies in by_reply for in_reply in replies for word in in_reply)
        vocabulary = sorted(word for word, count in uses.items() if count >= _FEWEST_REPLIES)
        if not vocabulary:
            return pd.DataFrame(columns=CHANGES)
        was, is_now = np.array(
            [[[word in each for word in vocabulary] for each in replies] for replies in by_reply], float
        )
        table = pd.DataFrame({"word": vocabulary, "before": was.mean(axis=0), "after": is_now.mean(axis=0)})
        table = table.assign(**after.iloc[0][CHANGES[:2]], p=Units.of(after, self.bench.seed).swap_p(is_now - was))
        moved = (table["after"] - table["before"]).abs()
        return table.loc[moved[moved > 0].nlargest(_WORDS_LISTED).index, CHANGES]
