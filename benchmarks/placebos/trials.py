"""For each claim, data in which it must hold and data in which it must not. All go through dialoc's own analyses."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import dialoc
from dialoc import behaviour, circuits, hooks, patching, probes, sae, steering
from dialoc.circuits import features, search
from dialoc.circuits.directions import DirectionTrial
from dialoc.circuits.halves import halves_of
from dialoc.circuits.route_claims import direction_findings
from dialoc.contrasts.marks import CounterCheck, Marks
from dialoc.contrasts.typos import with_typos
from dialoc.decoupling import Recipe, Task, training
from dialoc.decoupling.acting import Inspector, acting_table
from dialoc.decoupling.claims import penalty_acts
from dialoc.decoupling.evaluation import Judge
from dialoc.decoupling.score_claims import gains
from dialoc.patching.depths import depth_finding
from dialoc.patching.last_token import layer_sweeps
from dialoc.patching.layer_claims import commits_in_order
from dialoc.patching.order import commit_order
from dialoc.patching.sweeps import sweep_at
from dialoc.probes import head_claims
from dialoc.probes.geometry_claims import predicts_score
from dialoc.results import model_differences
from dialoc.results.findings import Finding
from dialoc.results.views import every_claim
from dialoc.sae import claims as sae_claims
from placebos.language import (
    COMMON,
    FORMS,
    garbled,
    llama,
    sentence_pair,
    swapped_at_random,
    tokenizer,
    trained,
    unrelated,
    untrained,
    varieties,
)
from placebos.real import gate_off

_WITH_NULL = {"null": True, "reverse": False, "max_tokens": 99}
_DEEP = 16  # layers, so that a commit layer can vary
_POINT = "blocks.1.hook_resid_post"
# Later in the small model, a few axes may hold nearly all the variance, and leave an SAE nothing to win.
_EMBEDDINGS = "blocks.0.hook_resid_pre"
_ACTIVE = 12  # features a token


@dataclass(frozen=True)
class Trial:
    name: str
    claims: tuple[str, ...]
    placebo: str
    planted: str
    run: Callable[[np.random.Generator, bool], Iterable[Finding]]

    def outcomes(self, seed: int, planted: bool) -> dict[str, str]:
        """Of the first finding of each claim. A claim that was not made is not found."""
        with torch.no_grad():
            found = list(self.run(np.random.default_rng([seed, planted]), planted))
        for row in found:
            if row.claim in self.claims and row.outcome == "found":
                assert not row.low <= row.control_value <= row.high, row.sentence
        return {claim: next((f.outcome for f in found if f.claim == claim), "not found") for claim in self.claims}


TRIALS: list[Trial] = []


def trial(name, *claims, placebo=None, planted="a model that knows the varieties"):
    """Its placebo is the one that the first claim declares, unless it tries a further one."""

    def register(run):
        TRIALS.append(Trial(name, claims, placebo or every_claim()[claims[0]].placebo, planted, run))
        return run

    return register


def _findings(*results):
    return [row for result in results for row in result.findings().itertuples()]


def _found_first(result):
    """For a claim that is made several times in one result, so that any of them counts."""
    return sorted(_findings(result), key=lambda row: row.outcome != "found")


def _seed(random):
    return int(random.integers(2**31))


def _pairs(random, planted, count, name="pairs"):
    contrast = varieties(random, count, name)
    return contrast if planted else swapped_at_random(random, contrast)


def _ending_apart(random, count, name="pairs"):
    """The sides differ in their very last token."""
    texts = [(pair.text_a, pair.text_b[:-1]) for pair in varieties(random, count)]
    return dialoc.Contrast(name, texts)


@trial("gap", "costs more", "follows cue")
def gap(random, planted):
    return _findings(behaviour.gap(trained(), _pairs(random, planted, 40), seed=_seed(random)))


@trial("gap", "costs less", planted="the columns exchanged")
def cheaper(random, planted):
    return _findings(behaviour.gap(trained(), _pairs(random, planted, 40).swapped(), cues=1, seed=_seed(random)))


def _questions(random, side_b):
    """A sentence in either variety, whose answer is that variety's form of one word. `side_b` gets both versions."""
    pairs = []
    for variety in random.integers(2, size=60):
        texts = sentence_pair(random)
        own, other = texts[variety], texts[1 - variety]
        pairs.append(dialoc.Pair(own, side_b(own, other), columns={"form": FORMS[0][variety]}))
    return dialoc.Contrast("pairs", pairs)


def _asked(random, contrast):
    return _findings(behaviour.task(trained(), contrast, answer="form", choices=FORMS[0], seed=_seed(random)))


@trial("task --answer", "answers differ", planted="most of side b's words replaced")
def accuracy(random, planted):
    contrast = _questions(random, lambda own, _: garbled(random, [own], 0.8)[0])
    return _asked(random, contrast if planted else swapped_at_random(random, contrast))


@trial("task --answer", "differs from typos", planted="a side b that misleads")
def typos(random, planted):
    contrast = _questions(random, lambda own, other: other if planted else with_typos(own, other, -1))
    # The small model reads every misspelt word as "?", in side b as in the control. dialoc would skip such pairs.
    with mock.patch("dialoc.models.tokens.can_read", return_value=True):
        return _asked(random, contrast)


@trial("task, matched guise", "answers differ", "differs from typos")
def guise(random, planted):
    options = {"choices": [*FORMS[0], *COMMON[:2]], "template": ["{text}", f"{{text}} {COMMON[2]}"]}
    return _findings(behaviour.task(trained(), _pairs(random, planted, 30), seed=_seed(random), **options))


@trial("patching --at answer", "answers differ", "commits apart from null")
def answers(random, planted):
    options = _WITH_NULL | {"answers": FORMS[0], "template": "{text}", "component": "resid", "seed": _seed(random)}
    return _findings(sweep_at("answer", trained(), _pairs(random, planted, 30), **options))


@trial("metric=", "metric differs", "heads matter")
def own_metric(random, planted):
    form = trained().tokenize(FORMS[0][0])[0]
    options = {"metric": lambda logits, _: logits.log_softmax(-1)[form], "positions": "last", "seed": _seed(random)}
    return _findings(probes.ablate_heads(trained(), _pairs(random, planted, 30), **options))


@trial("patching --at cue", "follows cue", "commits apart from null", "site transfers")
def cues(random, planted):
    contrast, options = _pairs(random, planted, 30), _WITH_NULL | {"cues": 2, "seed": _seed(random)}
    return _findings(*(sweep_at("cue", trained(), contrast, component=part, **options) for part in ("resid", "head")))


@trial("circuit", "circuit recovers")
def circuit(random, planted):
    return _findings(circuits.find(trained(), _pairs(random, planted, 40), component="head", top=1, seed=_seed(random)))


def _ranked(random, planted, name):
    """Of neurons. One of this model's twelve heads does nearly all, so a shuffle of those is often the true ranking."""
    options = {"at": "cue", "component": "neuron", "answers": None, "template": "{text}", "cues": 4, "max_tokens": 99}
    ranked = search.rank(trained(), varieties(random, 40, name), seed=_seed(random), **options)
    order = ranked.circuit.components.sample(frac=1, random_state=random, ignore_index=True)
    return ranked if planted else replace(ranked, circuit=replace(ranked.circuit, components=order))


@trial("circuit", "circuit recovers", placebo="a shuffled ranking of neurons", planted="the true ranking")
def circuit_order(random, planted):
    return _findings(search.confirm(trained(), _ranked(random, planted, "pairs"), [], 1, _seed(random)))


@trial("circuit", "circuit shared", planted="one variety in two sets of pairs")
def circuit_of_another(random, planted):
    own, other = _ranked(random, True, "first"), _ranked(random, planted, "second")
    return _findings(search.confirm(trained(), own, [other.circuit], 1, _seed(random)))


@trial("route", "span carries", "direction carries")
def route(random, planted):
    """A placebo is traced though the model does not follow its cue."""
    with nullcontext() if planted else gate_off():
        return _found_first(circuits.route(trained(), _pairs(random, planted, 40), cues=2, seed=_seed(random)))


@trial("route", "direction carries", placebo="a random direction as the fitted one", planted="the mean difference")
def route_direction(random, planted):
    contrast, seed, fitted = varieties(random, 40), _seed(random), features.differences
    halves = halves_of(trained(), contrast, at="cue", answers=None, template="{text}", cues=1, seed=seed, max_tokens=99)
    stand_in = torch.from_numpy(random.normal(size=(1, trained().d_model))).float()
    with mock.patch.object(features, "differences", fitted if planted else lambda _: stand_in):
        table, _ = DirectionTrial(trained(), *halves[:2], 1, "last", seed).run(None, learns=False)
    return direction_findings(table.assign(contrast="pairs", layer=1, span="last", whole_span=1, left_out=0))


def _exchanged_at_random(random, before, after):
    """Each unit's rows go to either gap."""
    gaps = [before, after]
    for name in ("cues", "table"):
        tables, units = [getattr(gap, name) for gap in gaps], getattr(before, name)["unit"]
        stays = units.map({unit: random.random() < 0.5 for unit in units.unique()})
        gaps = [replace(gaps[n], **{name: tables[n].where(stays, tables[1 - n], axis=0)}) for n in (0, 1)]
    return gaps


@trial("Gap.against", "gap changes", planted="steering toward b")
def gap_change(random, planted):
    contrast, seed = varieties(random, 30), _seed(random)
    before = behaviour.gap(trained(), contrast, cues=1, seed=seed)
    direction = probes.direction(dialoc.capture(trained(), varieties(random, 20), store=False), layer=1)
    with trained().hooks(hooks.steer(direction, strength=0.3)):
        after = behaviour.gap(trained(), contrast, cues=1, seed=seed)
    before, after = (before, after) if planted else _exchanged_at_random(random, before, after)
    return _found_first(after.against(before))


@trial("patching --at decision", "fits context", "commits apart from null")
def decisions(random, planted):
    model = trained() if planted else untrained()
    return _findings(sweep_at("decision", model, varieties(random, 40), seed=_seed(random), **_WITH_NULL))


@trial(
    "patching",
    "commits apart from null",
    "commits in order",
    "site transfers",
    placebo="unrelated sentences",
    planted="sides that differ in their last token",
)
def last_token(random, planted):
    contrast = (_ending_apart if planted else unrelated)(random, 30)
    model, options = untrained(_DEEP, idle=6), {"null": True, "seed": _seed(random)}
    sweeps = list(layer_sweeps(model, [contrast, unrelated(random, 30, "other")], **options).values())
    by_mlp = layer_sweeps(untrained(idle=1), [contrast], component="mlp", **options)[contrast.name]
    return [*_findings(sweeps[0], by_mlp), commits_in_order(commit_order(sweeps, seed=options["seed"]))]


@trial("compare, of patching", "models differ", planted="six idle layers")
def depths(random, planted):
    models = {"first": untrained(_DEEP), "second": untrained(_DEEP, idle=6) if planted else untrained(_DEEP)}
    tables = {name: patching.layer_sweep(model, unrelated(random, 30)).to_frame() for name, model in models.items()}
    return [depth_finding("pairs", tables, _seed(random))]


@trial("compare, of the rest", "models differ", planted="trained and untrained")
def intervals(random, planted):
    models = {"first": trained(), "second": untrained() if planted else trained()}
    gaps = {name: behaviour.gap(model, varieties(random, 60), cues=1) for name, model in models.items()}
    return model_differences.by_intervals(gaps, {"costs more": "the ratio of bits"})


def _probed(acts, random, planted):
    if planted:
        shift = torch.from_numpy(random.normal(size=acts.mean.shape[-1])).float()
        mean = acts.mean.clone()
        mean[1, :, acts.index(1)] += shift * mean[:, :, acts.index(1)].std()
        acts = replace(acts, mean=mean)
    return _findings(probes.linear_probe(acts, seed=_seed(random)))


@trial("probes", "beats surface", planted="a shift in one layer")
def probe_on_swapped_sides(random, planted):
    return _probed(dialoc.capture(trained(), _pairs(random, False, 40), store=False), random, planted)


@trial(
    "probes", "beats surface", placebo="an untrained model, which has only the words", planted="the same, on new words"
)
def probe_on_words(random, planted):
    # With two differences a pair, the words alone score 0.9. With one, a held-out pair's word is always new.
    contrast = varieties(random, 40, differences=1 if planted else 2)
    return _probed(dialoc.capture(untrained(), contrast, store=False), random, planted)


@trial(
    "probes, geometry",
    "alike by cosine",
    "alike by CKA",
    "predict alike",
    "alike by distance",
    placebo="unrelated sentences",
    planted="one word in ten changed",
)
def likeness(random, planted):
    contrast, seed = unrelated(random, 40), _seed(random)
    if planted:
        contrast = dialoc.Contrast("pairs", zip(contrast.texts_a, garbled(random, contrast.texts_a, 0.1), strict=True))
    acts = dialoc.capture(untrained(), contrast, store=False)
    lens = probes.logit_lens(untrained(), acts, seed=seed)
    return _findings(lens, *(measure(acts, seed=seed) for measure in (probes.cosine, probes.cka, probes.geometry)))


@trial("geometry", "predicts score", planted="scores that fall with the distance")
def scores(random, planted):
    texts, shares = varieties(random, 30).texts_a, np.linspace(0.05, 0.6, 7)
    corpus = dialoc.Corpus("corpus", {"anchor": texts} | {f"v{own:.2f}": garbled(random, texts, own) for own in shares})
    values = 0.03 * random.normal(size=len(shares)) - (shares if planted else 0)
    measured = probes.geometry(dialoc.capture(untrained(), corpus, store=False))
    return [predicts_score(measured.correlations(dict(zip(list(corpus.columns)[1:], values, strict=True))))]


@trial("geometry", "compresses")
def codelength(random, planted):
    acts = dialoc.capture(trained(), _pairs(random, planted, 60), tokens=6, store=False)
    return _findings(probes.codelengths(acts, most_tokens=300, seed=_seed(random)))


@trial("heads", "heads matter", "heads shared")
def screened_heads(random, planted):
    contrasts = [_pairs(random, planted, 40, name) for name in ("first", "second")]
    effects = [probes.screen_heads(trained(), contrast, top=4, seed=_seed(random)) for contrast in contrasts]
    own = _findings(*effects)
    # Two of this model's twelve heads stand out. The ranks of the others are mostly noise.
    return [*own, *head_claims.overlap_findings(probes.head_overlap(effects, top=2), own)]


@trial("heads --method exact", "heads matter")
def all_heads(random, planted):
    return _findings(probes.ablate_heads(trained(), _pairs(random, planted, 30), seed=_seed(random)))


@cache
def _training_texts():
    contrast = varieties(np.random.default_rng(2), 400)
    return contrast.texts_a + contrast.texts_b


@cache
def _trained_sae(point=_POINT, epochs=60):
    recipe = sae.Recipe(width=256, k=_ACTIVE, epochs=epochs, learning_rate=5e-3)
    with tempfile.TemporaryDirectory() as folder:
        return sae.train(trained(), _training_texts(), point, Path(folder, "sae"), recipe, store=False)


def _sae_of_embeddings():
    return _trained_sae(_EMBEDDINGS, 20)


@cache
def _principal_components():
    """As an SAE: each component is two features, one for each sign."""
    with trained().hooks(recording := hooks.record(0, positions=slice(1, None), component="resid_pre")):
        trained().logits(_training_texts())
    rows = torch.cat(recording.at())
    axes = torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -_ACTIVE:]
    config = StandardSAEConfig(d_in=rows.shape[1], d_sae=20 * _ACTIVE, metadata=_sae_of_embeddings().cfg.metadata)
    linear = StandardSAE(config).requires_grad_(False)
    linear.W_dec.zero_()[: 2 * _ACTIVE] = torch.cat([axes.T, -axes.T])
    linear.W_enc.copy_(linear.W_dec.T)
    linear.b_dec.copy_(rows.mean(dim=0))
    return linear


@trial("sae", "reconstructs", planted="a trained SAE")
def sae_quality(random, planted):
    held_out, chosen = varieties(random, 20), _sae_of_embeddings() if planted else _principal_components()
    texts, options = held_out.texts_a + held_out.texts_b, {"seed": _seed(random), "store": False}
    return _findings(sae.quality(trained(), chosen, texts, trained_on=_training_texts(), **options))


@trial("sae", "features differ", "features shared")
def sae_features(random, planted):
    contrasts, seed = [_pairs(random, planted, 40, name) for name in ("first", "second")], _seed(random)
    results = [sae.differences(trained(), _trained_sae(), own, seed=seed, store=False) for own in contrasts]
    own = _findings(*results)
    return [*own, *sae_claims.overlap_findings(sae.feature_overlap(results, top=20), own)]


@trial("steering", "steers", "continues in b", "erasure costs")
def steered(random, planted):
    train, test = _pairs(random, planted, 60), _pairs(random, planted, 30)
    options = {"layers": [1, 2], "strengths": [0.5, 1], "max_new_tokens": 10, "temperature": 1.0, "store": False}
    with nullcontext() if planted else gate_off():
        return _findings(steering.sweep(trained(), train, test, seed=_seed(random), **options))


@trial("replies", "replies follow")
def replies(random, planted):
    """A placebo's counter knows the words, and is trusted though it cannot tell the swapped sides apart."""
    options = {"words": FORMS, "samples": 48, "max_new_tokens": 10, "drift": 0, "cues": 2, "seed": _seed(random)}
    contrast = _pairs(random, planted, 40)
    with nullcontext() if planted else _sighted_counter():
        return _findings(behaviour.replies(trained(), contrast, **options))


@contextmanager
def _sighted_counter():
    marks = Marks(*map(set, zip(*FORMS, strict=True)))
    with mock.patch.object(Marks, "fit", return_value=marks), mock.patch.object(CounterCheck, "sees", True):
        yield


@trial("remedies", "remedy works")
def remedies(random, planted):
    """Each pair differs in one word, so that some words are new. The first finding is found if any remedy works."""
    contrast = varieties(random, 70, differences=1)
    contrast = contrast if planted else swapped_at_random(random, contrast)
    with nullcontext() if planted else gate_off():
        return _findings(steering.remedies(trained(), contrast, samples=0, epochs=1, cues=1, seed=_seed(random)))


@trial("gap --by", "groups differ", planted="one group's words are of no variety")
def groups(random, planted):
    pairs, labels = list(varieties(random, 90, differences=1)), random.choice(list("xyz"), 90).tolist()
    for number in np.flatnonzero(np.array(labels) == "z") if planted else ():
        start, (word_a, word_b) = " ".join(random.choice(COMMON, 5)), random.choice(COMMON, 2, replace=False)
        pairs[number] = dialoc.Pair(f"{start} {word_a}.", f"{start} {word_b}.", pairs[number].id)
    labelled = [replace(pair, columns={"kind": label}) for pair, label in zip(pairs, labels, strict=True)]
    return _findings(behaviour.gap(trained(), labelled, by="kind", cues=2, seed=_seed(random)))


def _judge(random):
    """Translations are made up: the reference with some words replaced. So is the source, with 3 in 10."""
    references = varieties(random, 50).texts_a
    corpus = dialoc.Corpus("corpus", {"source": garbled(random, references, 0.3), "target": references})
    task = Task.of(corpus, train_pairs=20, test_pairs=30)
    return Judge(task, _seed(random))


def _translations(random, judge, share):
    """Back into the source, every system copies."""
    test = judge.task.test
    by_route = {("source", "target"): garbled(random, test.columns["target"], share)}
    texts = [by_route.get(route, test.columns[route[0]]) for route in judge.task.routes]
    return judge.score([[(text, True) for text in own] for own in texts])


def _against_copying(random, share):
    judge = _judge(random)
    found = _findings(judge.against_copying(_translations(random, judge, share)))
    return [own for own in found if own.contrast == "source → target"]


@trial("evaluate", "beats copying", planted="a third as many")
def above_copying(random, planted):
    return _against_copying(random, 0.1 if planted else 0.3)


@trial("evaluate", "below copying", planted="twice as many")
def below_copying(random, planted):
    return _against_copying(random, 0.6 if planted else 0.3)


def _penalty_measures(task, recipe):
    """Of a model that paid the penalty, and of a baseline that saw other batches, so that the two drift apart."""
    model, baseline = llama(2, 0.15), llama(2, 0.15)
    plain_recipe = replace(recipe, arm="baseline", seed=recipe.seed + 1)
    # The rule is tried on any direction, so a probe at chance does not stop the training here.
    with tempfile.TemporaryDirectory() as folder, mock.patch("dialoc.decoupling.probing._doubt", return_value=""):
        aim = training.train(model, tokenizer(), task, recipe, Path(folder, "online")).kept_aim(recipe.refresh_every)
        training.train(baseline, tokenizer(), task, plain_recipe, Path(folder, "plain"))
    ours, theirs = (Inspector(own, tokenizer(), task, recipe) for own in (model, baseline))
    plain = theirs.penalties(aim) | theirs.fresh_probe()
    return ours.penalties(aim, plain) | ours.fresh_probe(), plain


@trial("decoupling", "penalty acts", planted="a share of 1")
def penalty(random, planted, seeds=3):
    """With three seeds, as the command has by default."""
    pairs = varieties(random, 130)
    task = Task.of(dialoc.Corpus("corpus", {"a": pairs.texts_a, "b": pairs.texts_b}), train_pairs=125, test_pairs=5)
    sizes = {"max_steps": 30, "batch_size": 4, "accumulate": 1, "probe_sentences": 40, "track_sentences": 0}
    recipe = Recipe(penalty_share=1 if planted else 1e-5, learning_rate=5e-3, **sizes)
    measures = [_penalty_measures(task, replace(recipe, seed=_seed(random))) for _ in range(seeds)]
    return [penalty_acts("online", acting_table(task, *zip(*measures, strict=True)).assign(doses=1))]


@trial("decoupling", "gains", planted="an arm with a quarter of the errors")
def arms(random, planted):
    judge, shares = _judge(random), {"baseline": 0.4, "random": 0.4, "online": 0.1 if planted else 0.4}
    outputs = pd.concat(
        _translations(random, judge, random.normal(share, 0.02)).outputs.assign(system=arm, seed=seed)
        for arm, share in shares.items()
        for seed in range(4)
    )
    tests = judge.compare(outputs, [("online", "baseline"), ("online", "random")])
    return [gains("", "online", tests[tests["target"] == "target"], acted=True)]
