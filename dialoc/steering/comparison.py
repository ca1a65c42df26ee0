"""The known ways to make a model write a variety, on equal terms."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from dialoc.contrasts.marks import Marks, try_counter
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.word_lists import Words, as_word_list
from dialoc.errors import DialocError, check_positive
from dialoc.models import HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.results.frames import having
from dialoc.results.sides import Sides, languages_of
from dialoc.stats import holm
from dialoc.steering.bench import Bench
from dialoc.steering.candidates import Candidate, Maker
from dialoc.steering.exports import about_model
from dialoc.steering.ladder import LADDER, Rung, climb, control_picks, labels_of, ladder_table, rate_of
from dialoc.steering.outcomes import Remedies
from dialoc.steering.remedy import Remedy
from dialoc.steering.remedy_claims import outcome
from dialoc.steering.side_effects import CHANGES, Observer
from dialoc.steering.wishes import KINDS, check_wishes

_CHOICES = ["remedy", "layers", "pair_id", "unit", "word_a", "word_b", "lead", "control_share"]
_TESTED = ["best_control_rate", "p", "behind_p"]
_TESTED += [f"{name}{end}" for name in ("gain", "lift") for end in ("", "_low", "_high")]


def _tested(bench: Bench, rung: Rung, unchanged: Rung) -> dict[str, Any]:
    """The gain is over the controls' mean, and the lift over the unchanged model. It must have both."""
    picks, controls = (rung.leads > 0).astype(float), control_picks(rung, unchanged)
    gains, lifts = picks - controls.mean(axis=0), picks - (unchanged.leads > 0)
    row = bench.units.mean(gains).columns("gain") | bench.units.mean(lifts).columns("lift")
    p = np.maximum(bench.units.lead_p(gains), bench.units.lead_p(lifts))
    return row | {"p": float(p), "best_control_rate": max(map(rate_of, controls))}


def _with_verdicts(bench: Bench, rows: Iterable[dict[str, Any]], rungs: dict[int, Rung]) -> pd.DataFrame:
    """`rungs` has the chosen one for each row that has one."""
    tests = having(pd.DataFrame(rows), _TESTED).drop(columns="chosen")
    tests.loc[tests["p"].notna(), "p"] = holm(tests["p"].dropna().tolist())
    tests["works"] = [number > 0 and outcome(row)[0] is True for number, (_, row) in enumerate(tests.iterrows())]
    in_order = tests[tests["works"]].sort_values(["rate", "bits_ratio"], ascending=[False, True], kind="stable").index
    for number in in_order[1:]:
        ahead = (rungs[in_order[0]].leads > 0).astype(float) - (rungs[number].leads > 0)
        # The best was picked among them by these same choices, so any two might have been compared.
        tests.loc[number, "behind_p"] = min(1, bench.units.lead_p(ahead) * len(in_order) * (len(in_order) - 1) / 2)
    return tests.assign(recommended=tests.index.isin(in_order[:1]))


def _choice_table(bench: Bench, rungs: Iterable[Rung], unchanged: Rung) -> pd.DataFrame:
    rows = [
        (*labels_of(rung.remedy).values(), facing.pair.id, facing.unit, facing.word_a, facing.word_b, lead, share)
        for rung in rungs
        for facing, lead, share in zip(
            bench.new_choices, rung.leads, control_picks(rung, unchanged).mean(axis=0), strict=True
        )
    ]
    return pd.DataFrame(rows, columns=_CHOICES)


def _stacked(tables: Iterable[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)]
    return pd.concat(filled, ignore_index=True) if filled else pd.DataFrame(columns=columns)


def _compare(
    bench: Bench, candidates: Iterable[Candidate], observer: Observer
) -> tuple[dict[str, Any], dict[int, Rung]]:
    """The tables; and by row of `tests`, the chosen rung. The first row is the unchanged model's."""
    (unchanged,) = climb(bench, Candidate(Remedy(), strengths=[0]))
    as_it_is = observer.observe(unchanged)
    rows = [ladder_table(bench, [unchanged], unchanged).iloc[0].to_dict() | {"left_out": ""} | as_it_is.row]
    chosen, ladders, replies, changes = {0: unchanged}, [], [as_it_is.replies], []
    for candidate in candidates:
        rows.append(labels_of(candidate.remedy) | {"left_out": candidate.left_out})
        rungs = [] if candidate.left_out else climb(bench, candidate)
        ladders.append(ladder := ladder_table(bench, rungs, unchanged))
        # If every strength costs too much, the cheapest shows what the remedy would do.
        for number in ladder.sort_values(["chosen", "training_bits_ratio"], ascending=[False, True]).index[:1]:
            rung = chosen[len(rows) - 1] = rungs[number]
            effects = observer.observe(rung)
            rows[-1] |= ladder.loc[number].to_dict() | _tested(bench, rung, unchanged) | effects.row
            replies.append(effects.replies)
            changes.append(observer.changes(as_it_is.replies, effects.replies))
    sizes = {"choices": len(bench.new_choices), "units": bench.units.count}
    tables = {"table": _stacked(ladders, LADDER), "tests": _with_verdicts(bench, (row | sizes for row in rows), chosen)}
    tables |= {"replies": _stacked(replies, list(replies[0])), "changes": _stacked(changes, CHANGES)}
    return tables | {"choices": _choice_table(bench, chosen.values(), unchanged)}, chosen


@torch.no_grad()
def remedies(
    model: HookedModel,
    contrast: Pairs,
    *,
    remedy: str | Sequence[str] = KINDS,
    words: Words = (),
    names: Sequence[str] = (),
    instruction: str = "",
    held_out: float = 0.4,
    epochs: int = 3,
    samples: int = 96,
    max_new_tokens: int = 24,
    cues: int = 2,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Remedies:
    """Tries each way to make the model write side b, beside its control, and recommends one or none.

    Each strength is chosen on training pairs. It is tested on held-out choices of words that no training pair has.

    Args:
        model: The model, with any active hooks. Inside `model.chat()` all is measured in its reply.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        remedy: Any of "prompt", "examples", "bias", "vector", "heads" and "lora".
        words: Further marks, as for `behaviour.replies`. The logit bias knows them too.
        names: What to call the two sides, in the instruction too. By default the names of the contrast's varieties.
        instruction: The prompt's wording, in which `{variety}` marks the name's place.
        held_out: The share of pairs to test on.
        epochs: How often LoRA reads each of its sentences.
        samples: How many replies to sample under each remedy. 0 leaves them out.
        max_new_tokens: The length of a reply.
        cues: How many other pairs to put before each choice, in the search for the circuit.
        seed: Seeds the split, the controls, the training, the sampling and the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    kinds = [remedy] if isinstance(remedy, str) else list(remedy)
    check_wishes(kinds, names, instruction, samples)
    check_positive(epochs=epochs, max_new_tokens=max_new_tokens, cues=cues)
    if model.remote:
        raise DialocError("A remedy changes the model, which a remote one does not allow.")
    contrast, listed = as_contrast(contrast), as_word_list(words)
    contrast = contrast.named(*names) if names else contrast
    pairs, sides = tokenize_pairs(model, contrast, max_tokens), Sides.of(contrast.name, languages_of(contrast))
    bench = Bench(model, pairs.contrast, held_out, seed)
    if not bench.has_room("", max_new_tokens):
        raise DialocError("A sentence and a reply need more positions than the model has. Lower --max-tokens.")
    are_named = sides.are_named and sides.b != f"reworded {sides.a}"
    maker = Maker(bench, sides[:2] * are_named, instruction, listed, cues, epochs, max_new_tokens)
    wanted = [kind for kind in KINDS if kind in kinds]
    candidates: Iterable[Candidate] = (candidate for kind in wanted for candidate in getattr(maker, kind)())
    if reason := bench.why_unfit():
        candidates = [Candidate(Remedy(kind, variant="all" * (kind == "lora")), left_out=reason) for kind in wanted]
    counter = Marks.fit(pairs.contrast, listed), try_counter(pairs.contrast, listed, seed).sees
    tables, chosen = _compare(bench, candidates, Observer(bench, *counter, samples, max_new_tokens))
    tests = tables["tests"] = tables["tests"].assign(has_word_list=any(listed))
    by_merit = tests.loc[list(chosen)[1:]].sort_values(["recommended", "works", "rate"], ascending=False, kind="stable")
    best = {kind: chosen[number].remedy for number, kind in by_merit["remedy"].drop_duplicates().sort_index().items()}
    about = about_model(model) | {"seed": seed}
    about |= {"sides": list(sides), "skipped": pairs.skipped}
    about["pairs"] = {"training": len(bench.training), "held_out": len(bench.held_out)}
    best = {kind: replace(each, origin=model.signature) for kind, each in best.items()}
    return Remedies(contrast.name, **tables, chosen=best, about=about)
