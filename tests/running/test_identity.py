import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dialoc
from dialoc.models.naming import locate
from dialoc.registry import analyses
from dialoc.results import load_run
from dialoc.running import driver
from dialoc.running.identity import identity_of
from tests.support import command, save_model

# Each setting stands in one of the two tables, with another value than its default.
SAME = {
    "out": Path("elsewhere"),
    "overwrite": True,
    "circuit": Path("any"),
    "export": Path("any"),
    "backend": "nnsight",
    "device": "cpu",
    "device_map": "auto",
    "batch_tokens": 64,
    "trust_remote_code": True,
    "no_store": True,
    "dtype": "float32",
    "gradient_checkpointing": True,
    "save_every": 7,
    "comet": "off",
    "comet_model": "unused-without-the-program",
}
OTHER = {
    "limit": 21,
    "sample": 25,
    "longest": 60,
    "seed": 1,
    "protocol": "paper",
    "remote": True,
    "max_tokens": 30,
    "contrast": ("d3",),
    "at": "decision",
    "component": {"patching": "mlp", "circuit": ("head",)},
    "reverse": True,
    "null": False,
    "cues": 3,
    "marks": 5,
    "per_half": 5,
    "no_learn": True,
    "samples": 5,
    "drift": 0,
    "remedy": ("bias",),
    "names": ("x", "y"),
    "instruction": "In {variety}:",
    "yardstick": "d1",
    "transfer_to": ("d2",),
    "ablation": "zero",
    "top": 3,
    "layers": (1,),
    "corpus": "d3",
    "varieties": ("x", "y"),
    "anchor": "nno",
    "probe_tokens": 0,
    "sentence": 1,
    "layer": 1,
    "point": "blocks.0.hook_mlp_out",
    "architecture": "jumprelu",
    "width": 99,
    "k": 3,
    "epochs": 2,
    "learning_rate": 0.5,
    "batch_size": 3,
    "pooling": "mean",
    "held_out": 0.3,
    "read": 1,
    "features": (1,),
    "strengths": (3.0,),
    "no_erase": True,
    "max_new_tokens": 2,
    "temperature": 0.1,
    "dominant": "nno",
    "train_pairs": 20,
    "test_pairs": 5,
    "evaluate_on": "validation",
    "arms": ("static",),
    "seeds": (5,),
    "penalty_weight": (1.0,),
    "penalty_share": (0.1,),
    "no_chat": True,
    "any_model": True,
    "refresh_every": (3,),
    "penalty_tokens": "target",
    "subspace": "span",
    "points": ("blocks.0.hook_resid_post",),
    "accumulate": 1,
    "max_steps": 1,
    "patience": 1,
    "threshold": 0.5,
    "lora_rank": 2,
    "precision": "bfloat16",
    "probe_sentences": 9,
    "track_sentences": 0,
    "method": {"heads": "exact", "steering": "probe"},
    "chat": True,
    "choices": ("nei", "ja"),
    "template": ("Svar: {text}",),
}
NEED_MORE = {"model", "pair", "heads", "pivot", "corpus_path", "scores", "sae", "text"}  # see the tests below
NEED_MORE |= {"system", "reply", "answer", "answers", "positions", "pattern", "words", "prompts", "filler", "by"}
NEED_MORE |= {"label_base", "shots", "shots_in", "normalise_length"}
REQUIRED = {"task": {"contrast": ("d1",), "choices": ("ja", "nei")}, "remedies": {"contrast": ("d1",)}}
EXCEPTIONS = {(name, "protocol") for name in ("gap", "task", "circuit", "route", "evaluate", "replies", "remedies")}
EXCEPTIONS |= {("task", "max_new_tokens")}  # nothing is generated with --choices
EXCEPTIONS |= {("decoupling", "device"), ("patching", "cues")}  # cues count only with --at cue
REFUSED = {("heads", "remote"), ("decoupling", "remote"), ("decoupling", "device_map"), ("patching", "template")}
REFUSED |= {(name, flag) for name in ("circuit", "route") for flag in ("remote", "template", "at")}  # see below
REFUSED |= {("remedies", "remote"), ("gap", "varieties")}


def key(name, tiny, **changes):
    analysis = analyses()[name]
    experiment = analysis.prepare(analysis.settings(**REQUIRED.get(name, {}) | changes))
    return identity_of(analysis, experiment, locate(str(tiny))).key


@pytest.mark.parametrize("name", analyses())
def test_each_setting_changes_the_identity_exactly_when_it_can_change_the_result(name, tiny, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no COMET
    usual = key(name, tiny)
    for setting in {field.name for field in fields(analyses()[name].settings)} - NEED_MORE:
        value = (SAME | OTHER)[setting]
        if (name, setting) not in REFUSED:
            changed = key(name, tiny, **{setting: value[name] if isinstance(value, dict) else value}) != usual
            assert changed == ((setting in OTHER) != ((name, setting) in EXCEPTIONS)), setting


def test_answers_templates_and_the_chat_count_when_they_are_used(tiny, d1):
    for name, answer in {"pairs": "ja", "edited/pairs": "jo"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        columns = {"label": answer, "answer_a": answer, "answer_b": "nei"}
        d1.with_pairs(replace(pair, columns=columns) for pair in d1[:3]).save(f"{name}.jsonl")
    both = [{"contrast": ("edited/pairs.jsonl",)}, {}, {"chat": True}]
    both += [{"chat": True, "system": "Svar kort."}, {"chat": True, "reply": "Svar:"}]
    task = {"contrast": ("pairs.jsonl",), "answer": "label", "choices": ()}
    keys = [key("task", tiny, **task | own) for own in [*both, {"pattern": "x"}, {"max_new_tokens": 3}]]
    patching = {"contrast": ("pairs.jsonl",), "at": "answer"}
    more = [{"answers": ("nei", "ja")}, {"template": "Svar: {text}"}, {"positions": True}]
    keys += [key("patching", tiny, **patching | own) for own in both + more]
    for name in ("circuit", "route"):
        keys += [key(name, tiny, **patching | own) for own in [*both, *more[:2], {"at": "cue"}]]
    assert len(set(keys)) == len(keys)
    assert key("patching", tiny, **patching, answers=("ja", "nei")) == key("patching", tiny, **patching)


def test_the_cells_that_are_read_count_and_no_others(tiny, d1):
    for name, columns in {"pairs": {}, "group/pairs": {"kind": "y"}, "cell/pairs": {"hint": "y"}}.items():
        Path(name).parent.mkdir(exist_ok=True)
        columns = {"label": 1, "kind": "x", "hint": "x"} | columns
        d1.with_pairs(replace(pair, columns=columns) for pair in d1[:3]).save(f"{name}.jsonl")

    def distinct(name, **options):
        files = ("pairs.jsonl", "group/pairs.jsonl", "cell/pairs.jsonl")
        usual, *edited = (key(name, tiny, contrast=(file,), **options) for file in files)
        return [each != usual for each in edited]

    for name in ("gap", "task", "replies"):
        assert distinct(name) == [False, False] and distinct(name, by="kind") == [True, False]
    assert distinct("task", choices=("{hint}", "nei")) == distinct("task", template=("{text}{hint}",)) == [False, True]
    for name in ("patching", "circuit"):
        assert distinct(name, at="answer", answers=("ja", "nei"), template="{text}{hint}") == [False, True]
    task = {"contrast": ("pairs.jsonl",), "answer": "label", "label_base": 0}
    changes = [{}, {"label_base": 1}, {"shots": 1}, {"shots": 1, "shots_in": "a"}, {"normalise_length": True}]
    assert len({key("task", tiny, **task | change) for change in changes}) == len(changes)


@pytest.mark.parametrize("setting", ["words", "prompts", "filler"])
def test_a_list_counts_by_its_content(setting, tiny):
    for name, word in {"one": "ikkje", "moved": "ikkje", "edited": "ikkji"}.items():
        Path(f"{name}.csv").write_text(f"ikke,{word}\njeg,eg\n")
    one, moved, edited = (key("replies", tiny, **{setting: Path(f"{name}.csv")}) for name in ("one", "moved", "edited"))
    assert one == moved and len({one, edited, key("replies", tiny)}) == 3


def test_on_a_seeded_walk_the_identity_changes_exactly_when_the_tables_do(tiny, d1, monkeypatch):
    """Really runs patching after each single change."""
    monkeypatch.setattr(driver, "_present", lambda run: None)
    shutil.copytree(tiny, "copied")
    save_model(Path("retrained"), seed=1)
    edited = [replace(d1[0], text_b="Heilt annleis."), *d1[1:8]]
    for folder, pairs in {"one": d1[:8], "moved": d1[:8], "edited": edited}.items():
        Path(folder).mkdir()
        d1.with_pairs(pairs).save(f"{folder}/pairs.jsonl")
    choices = {
        "model": [(str(tiny),), ("copied",), ("retrained",)],
        "contrast": [(f"{folder}/pairs.jsonl",) for folder in ("one", "moved", "edited")],
        "limit": [8, 99, 6],
        "dtype": ["auto", "float32", "bfloat16"],
        "seed": [0, 1],
        "reverse": [False, True],
        "null": [True, False],
        "component": ["resid", "mlp"],
        "batch_tokens": [None, 50],
        "backend": ["lens", "nnsight"],
        "protocol": ["controlled", "paper"],
    }
    analysis, random = analyses()["patching"], np.random.default_rng(0)
    state = {name: values[0] for name, values in choices.items()}

    def run(settings, folder):
        experiment = analysis.prepare(analysis.settings(**settings, out=Path(folder)))
        (job,) = driver.plan(analysis, experiment)
        done = driver.carry_out(job)
        return done.record["key"], [done.table(name) for name in done.tables if name.endswith(("patching", "curves"))]

    def alike(first, second):
        numbers = [pd.concat(tables).select_dtypes("number").to_numpy() for tables in (first, second)]
        return numbers[0].shape == numbers[1].shape and np.allclose(*numbers, atol=1e-3, equal_nan=True)

    steps = [(name, value) for name, values in choices.items() for value in values[1:]]
    before, seen = run(state, "start"), set()
    for number in random.permutation(len(steps)):
        name, value = steps[number]
        after = run(state | {name: value}, f"step-{number}")
        assert (after[0] == before[0]) == alike(after[1], before[1]), (name, value, state)
        seen.add(after[0] == before[0])
        if value != "bfloat16":  # there the batches and the backend do change the rounding
            state, before = state | {name: value}, after
    driver.release_model()
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("name", "file"), [("evaluate", "prompts.csv"), ("decoupling", "processes.csv"), ("geometry", "scores.csv")]
)
def test_a_corpus_that_is_named_like_another_input_still_counts(name, file, tiny, d1):
    table = pd.DataFrame({variety: [f"{variety} {text}" for text in d1.texts_a[:30]] for variety in "wxyz"})
    Path("s.csv").write_text("variety,score\nx,1\ny,2\nz,3\n")
    settings = {"corpus": file} | ({"scores": Path("s.csv")} if name == "geometry" else {})
    table.to_csv(file, index=False)
    before = key(name, tiny, **settings)
    table.replace("vet", "tror", regex=True).assign(x=table["y"]).to_csv(file, index=False)
    assert key(name, tiny, **settings) != before


def test_other_inputs_count_by_their_content(tiny, d1):
    pd.DataFrame(dict.fromkeys("wxyz", d1.texts_a[:9])).to_csv("corpus.csv", index=False)
    d1[:9].save("sae.jsonl")
    for folder, number in {"one": 1, "moved": 1, "edited": 2}.items():
        Path(folder).mkdir()
        Path(folder, "scores.csv").write_text(f"variety,score\nx,{number}\ny,5\nz,7\n")
        Path(folder, "more.txt").write_text(f"Setning {number}.\n")
        Path(folder, "cfg.json").write_text(f'{{"k": {number}}}')
    for name, settings in [
        ("geometry", lambda folder: {"corpus": "corpus.csv", "scores": Path(folder, "scores.csv")}),
        ("sae", lambda folder: {"text": (Path(folder, "more.txt"),)}),
        ("sae", lambda folder: {"sae": folder, "contrast": ("sae.jsonl",)}),
    ]:
        one, moved, edited = (key(name, tiny, **settings(folder)) for folder in ("one", "moved", "edited"))
        assert one == moved != edited
    before = key("sae", tiny, sae="one", contrast=("sae.jsonl",))
    assert key("sae", tiny, sae="one", contrast=("sae.jsonl",), width=7) == before
    d1[1:10].save("sae.jsonl")
    assert key("sae", tiny, sae="one", contrast=("sae.jsonl",)) != before
    assert len({key("patching", tiny, at="positions", pair=pair.id) for pair in d1[:2]}) == 2
    assert key("heads", tiny, method="exact", heads=(1,)) != key("heads", tiny, method="exact")
    assert key("evaluate", tiny, corpus="corpus.csv", pivot="x") != key("evaluate", tiny, corpus="corpus.csv")


def test_the_default_limit_counts_usable_pairs_and_a_typed_one_counts_rows(tiny, d1):
    rows = [(pair.text_a, pair.text_a if number % 3 else pair.text_b) for number, pair in enumerate(d1)]
    dialoc.Contrast("sparse", rows).save("sparse.jsonl")
    usable = sum(a != b for a, b in rows[:50])
    for flags, pairs in [([], 50), (["--limit", 50], usable), (["--limit", "None"], sum(a != b for a, b in rows))]:
        command("patching", "--model", tiny, "--contrast", "sparse.jsonl", "--no-null", *flags, "--out", pairs)
        run = load_run(str(pairs))
        assert run.table("patching")["pair_id"].nunique() == pairs
        assert ("--limit" in run.record["command"]) == bool(flags) and "--no-null" in run.record["command"]
    assert usable < 20
