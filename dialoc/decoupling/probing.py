"""Probes on the model in training: the direction to penalise, and the measures to track."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from dialoc.activations import pooling
from dialoc.decoupling.chrf import corpus_chrf, sentence_statistics
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Task
from dialoc.models.layout import padded, plan_batches
from dialoc.models.tokens import encode
from dialoc.models.torch_hooks import watching
from dialoc.probes import VariationalProbe, fit_variational_probe, subspace_angles
from dialoc.protocols import protocol_of
from dialoc.stats import SIGNIFICANT

log = logging.getLogger(__name__)

_PROBE_EPOCHS = 15
_FRESH_ROWS = 200
_BATCH_TOKENS = 1024
Sentence = tuple[str, int]  # a variety, and a row of a split


@dataclass(frozen=True)
class Refresh:
    probe: VariationalProbe
    tracked: list[dict[str, Any]]  # a row for each variety
    doubt: str  # why the probe's direction is noise, if it is


def _doubt(probe: VariationalProbe, step: int) -> str:
    result = f"{probe.accuracy:.2f} on {probe.held_out} held-out sentences"
    if 0.5**probe.held_out > SIGNIFICANT:  # not even a perfect probe could pass
        log.warning("The probe at step %d cannot be judged (%s). Use more sentences for it.", step, result)
        return ""
    test = binomtest(round(probe.accuracy * probe.held_out), probe.held_out, alternative="greater")
    return f"the probe that finds its direction is no better than chance ({result})" * bool(test.pvalue > SIGNIFICANT)


class Prober:
    """Fits on training sentences alone, and uses no global random generator."""

    def __init__(self, model: Any, tokenizer: Any, task: Task, recipe: Recipe, points: Sequence[str]) -> None:
        self._model, self._tokenizer, self._task, self._recipe, self._points = model, tokenizer, task, recipe, points
        self._features: dict[str, dict[Sentence, Tensor]] = {}  # by split

    def _one_against_rest(self, variety: str, rows: int) -> list[Sentence]:
        """The rest take turns, row by row, so that both classes say the same things."""
        others = [name for name in self._task.varieties if name != variety]
        return [(others[row % len(others)], row) for row in range(rows)] + [(variety, row) for row in range(rows)]

    @torch.no_grad()
    def _pooled(self, sentences: Sequence[Sentence], split: str = "train") -> Float[Tensor, "sentence point d_model"]:
        columns, features = getattr(self._task, split).columns, self._features.setdefault(split, {})
        missing = [sentence for sentence in dict.fromkeys(sentences) if sentence not in features]
        texts = [columns[variety][row].strip() for variety, row in missing]
        tokens = encode(self._tokenizer, texts)
        for indices in plan_batches([len(ids) for ids in tokens], _BATCH_TOKENS):
            batch, device = padded([tokens[index] for index in indices]), self._model.device
            with watching(self._model, self._points) as seen:
                self._model.base_model(
                    batch.ids.to(device), attention_mask=batch.layout.real.long().to(device), use_cache=False
                )
            real, trims = batch.layout.real, protocol_of(self._recipe.protocol).trims_means
            hidden = [seen[name] for name in self._points]
            means = [pooling.masked_mean(x, pooling.ordinary_in_row(x, real) if trims else real).cpu() for x in hidden]
            features |= zip((missing[index] for index in indices), torch.stack(means, dim=1), strict=True)
        return torch.stack([features[sentence] for sentence in sentences])

    def _fit(self, variety: str, rows: int, seed: int, scale: tuple[Tensor, Tensor] | None = None) -> VariationalProbe:
        sentences = self._one_against_rest(variety, min(rows, len(self._task.train)))
        hidden, labels = self._pooled(sentences), torch.tensor([name == variety for name, _ in sentences])
        hidden = hidden if scale is None else (hidden - scale[0]) / scale[1]
        epochs = _PROBE_EPOCHS if scale is None else None
        return fit_variational_probe(hidden, labels, groups=[row for _, row in sentences], epochs=epochs, seed=seed)

    def refresh(self, step: int) -> Refresh:
        training = self._model.training
        self._model.eval()
        try:
            # The same seed each time, so that the direction drifts only because the model does.
            probe = self._fit(self._task.dominant, self._recipe.probe_sentences, self._recipe.seed)
            return Refresh(probe, self._track(probe) if self._recipe.track_sentences else [], _doubt(probe, step))
        finally:
            self._features.clear()
            self._model.train(training)

    def fresh_accuracy(self, rows: int) -> np.ndarray:
        """On each of the first validation pairs, the accuracy of a new linear probe on the mean of the points."""
        dominant = self._task.dominant
        known = self._one_against_rest(dominant, min(_FRESH_ROWS, len(self._task.train)))
        unseen = self._one_against_rest(dominant, rows)
        labels, expected = ([name == dominant for name, _ in sentences] for sentences in (known, unseen))
        # Standardised and fitted to the end, so that neither a small scale nor a short fit can hide the variety.
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        probe.fit(self._pooled(known).mean(dim=1).double().numpy(), labels)
        right = probe.predict(self._pooled(unseen, "validation").mean(dim=1).double().numpy()) == np.array(expected)
        return right.reshape(2, rows).mean(axis=0)

    def _track(self, probe: VariationalProbe) -> list[dict[str, Any]]:
        task, recipe = self._task, self._recipe
        rows = min(recipe.track_sentences, len(task.train))
        every = self._pooled([(name, row) for name in task.varieties for row in range(rows)])
        scale = None
        if protocol_of(recipe.protocol).standardises:
            scale = every.mean(dim=0), every.std(dim=0).clamp_min(1e-6)
        # With two varieties, one against the rest is the same problem twice.
        fitted = {
            name: self._fit(name, rows, recipe.seed, scale)
            for name in task.varieties[: None if len(task.varieties) > 2 else 1]
        }
        projections = ((probe.mix @ every) @ probe.direction).unflatten(0, (-1, rows))
        tracked = []
        for name, along in zip(task.varieties, projections, strict=True):
            coded = fitted.get(name, fitted[task.dominant])
            apart = name != task.dominant and name in fitted
            tracked.append(
                {
                    "variety": name,
                    "projection": float(along.abs().mean()),
                    "signed_projection": float(along.mean()),
                    "codelength": coded.codelength,
                    "compression": coded.compression,
                    "angle": subspace_angles(coded.direction, fitted[task.dominant].direction)[0] if apart else np.nan,
                    "chrf": self._validation_chrf(name, max(1, rows // 5)) if name != task.dominant else np.nan,
                }
            )
        return tracked

    @torch.no_grad()
    def _validation_chrf(self, variety: str, count: int) -> float:
        """By Hugging Face's own generation, since a `HookedModel` would take the model over."""
        rows, route = self._task.validation[:count], (self._task.pivot or self._task.dominant, variety)
        examples = self._task.examples(rows, self._tokenizer, [route])
        batch, device = padded([example.prompt for example in examples], pad_left=True), self._model.device
        ends = [*{example.answer[-1] for example in examples}]
        output = self._model.generate(
            batch.ids.to(device),
            attention_mask=batch.layout.real.long().to(device),
            max_new_tokens=max(len(example.answer) for example in examples) + 4,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=ends,
            pad_token_id=ends[0],
            use_cache=True,
        )
        texts = self._tokenizer.batch_decode(output[:, batch.ids.shape[1] :], skip_special_tokens=True)
        statistics = sentence_statistics([text.split("\n")[0] for text in texts], rows.columns[variety])
        return float(corpus_chrf(statistics.sum(axis=0)))
