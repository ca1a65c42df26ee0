"""Nested JSON, other columns, names, samples, and the memory that reading takes."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

from dialoc import Contrast, DialocError, Pair, load_contrast, load_corpus
from dialoc.contrasts.reading import as_contrast
from dialoc.results import load_run
from tests.support import command, data, refused

PAIRS = [("他没有钱。", "他沒有錢。"), ("我们不去。", "我們不去。")]


def texts(contrast):
    return [(pair.text_a, pair.text_b) for pair in contrast]


def write(name, value):
    lines = value if name.endswith("jsonl") else [value]
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


@pytest.mark.parametrize(("name", "count"), [("math", 300), ("logic", 362)])
def test_redial_imports_whole_with_its_labels(name, count):
    path = data("redial", f"{name}.json")
    paths = ["vanilla.original.prompt", "vanilla.aave.prompt"]
    command("contrasts", "import", path, "--columns", *paths, "--out", "x.jsonl")
    contrast, raw = load_contrast("x.jsonl"), json.loads(path.read_text())["vanilla"]
    expected = [(a["prompt"], b["prompt"], a["label"]) for a, b in zip(raw["original"], raw["aave"], strict=True)]
    assert [(pair.text_a, pair.text_b, pair.columns["label"]) for pair in contrast] == expected
    assert len(contrast) == count and (contrast[0].lang_a, contrast[0].lang_b) == ("original", "aave")


@pytest.mark.parametrize(
    ("name", "value", "paths"),
    [
        (
            "x.jsonl",
            [{"n": 7, "translation": {"cn": a, "tw": b}} for a, b in PAIRS],
            ["translation.cn", "translation.tw"],
        ),
        ("x.json", {"v": 1, "all": [{"n": 7, "t": {"cn": a, "tw": b}} for a, b in PAIRS]}, ["all.t.cn", "all.t.tw"]),
        ("x.json", {"all": [{"n": 7, "t": {"cn": a, "tw": b}} for a, b in PAIRS]}, ["t.cn", "t.tw"]),
        (
            "x.json",
            {side: [{"n": 7, "q": pair[n]} for pair in PAIRS] for n, side in enumerate(["cn", "tw"])} | {"tags": []},
            ["cn.q", "tw.q"],
        ),
        ("x.json", [{"n": 7, "rows": [{"cn": a, "tw": b} for a, b in PAIRS]}], ["rows.cn", "rows.tw"]),
    ],
)
def test_dotted_paths_in_their_usual_shapes(name, value, paths):
    contrast = load_contrast(write(name, value), columns=paths)
    assert texts(contrast) == PAIRS and [pair.columns for pair in contrast] == [{"n": 7}] * 2
    assert (contrast[0].lang_a, contrast[0].lang_b) == ("cn", "tw")
    assert list(load_corpus(name, paths).columns) == ["cn", "tw"]


def test_a_path_that_fails_lists_those_that_exist(capsys):
    write("x.json", {"set": {"cn": [{"q": a} for a, _ in PAIRS], "tw": [{"q": PAIRS[0][1]}], "hk": [{"q": "冇"}, {}]}})
    base = ["contrasts", "import", "x.json", "--out", "x.jsonl"]
    for flags in ([], ["--columns", "set.cn.q", "set.tw.text"], ["--columns", "cn", "tw"]):
        assert "set.cn.q, set.tw.q, set.hk.q" in refused(capsys, *base, *flags)
    assert "set.cn.q has 2, set.tw.q has 1" in refused(capsys, *base, "--columns", "set.cn.q", "set.tw.q")
    assert "record 2: 'set.hk.q' is missing" in refused(capsys, *base, "--columns", "set.cn.q", "set.hk.q")
    assert not Path("x.jsonl").exists()


def test_a_field_that_differs_between_the_sides_is_kept_for_each_and_follows_it():
    rows = [
        {"cn": {"q": a, "answer": "钱", "topic": "x"}, "tw": {"q": b, "answer": "錢", "topic": "x"}} for a, b in PAIRS
    ]
    contrast = load_contrast(write("x.json", rows), columns=["cn.q", "tw.q"])
    assert contrast[0].columns == {"answer_a": "钱", "answer_b": "錢", "topic": "x"}
    assert contrast.swapped()[0].columns == {"answer_a": "錢", "answer_b": "钱", "topic": "x"}


def test_other_columns_survive_import_normalising_and_a_second_import():
    Path("x.csv").write_text(
        "nb,nn,Label,,text_a,label\n«Ja.»,Jo.,007,mine,Yes.,=1\nNei.,Nei då.,,,,\n", encoding="utf-8"
    )
    command("contrasts", "import", "x.csv", "--columns", "nb", "nn", "--normalise", "--out", "x.jsonl")
    command("contrasts", "import", "x.jsonl", "--out", "y.jsonl")
    kept = {"Label": "007", "(column 4)": "mine", "text_a (column 5)": "Yes.", "label (column 6)": "=1"}
    assert [(pair.text_a, pair.columns) for pair in load_contrast("y.jsonl")] == [("Ja.", kept), ("Nei.", {})]
    frame = pd.DataFrame({"text_a": ["Ja."], "text_b": ["Jo."], "choices": [["x", "y"]]})
    assert as_contrast(frame)[0].columns == {"choices": ["x", "y"]}
    with pytest.raises(DialocError, match="own fields"):
        Contrast("x", [Pair("Ja.", "Jo.", columns={"Text A": "Yes."})]).save("z.jsonl")


def test_the_sides_names_reach_a_run(tiny):
    Path("x.csv").write_text("Bokmål,Nynorsk\nJeg vet ikke.,Eg veit ikkje.\nHun kom.,Ho kom.\n", encoding="utf-8")
    command("contrasts", "import", "x.csv", "--names", "Oslo", "Voss", "--out", "y.jsonl")
    command("patching", "--model", tiny, "--contrast", "x.csv", "y.jsonl", "--out", "run")
    names = [about["languages"] for about in load_run("run").datasets.values()]
    assert names == [["Bokmål", "Nynorsk"], ["Oslo", "Voss"]]


def test_a_sample_is_seeded_usable_and_spread_over_the_file(d1, tiny):
    Contrast("x", [(p.text_a, p.text_a if n % 2 else p.text_b) for n, p in enumerate(d1)]).save("x.jsonl")

    def drawn(seed):
        command("contrasts", "import", "x.jsonl", "--sample", 60, "--seed", seed, "--out", "y.jsonl", "--overwrite")
        return [int(pair.id) for pair in load_contrast("y.jsonl")]

    ids = drawn(1)
    assert ids == drawn(1) != drawn(2) and ids == sorted(ids) and len(ids) == 60
    assert not any(number % 2 for number in ids) and 70 < sum(ids) / 60 < 130
    command(
        "patching", "--model", tiny, "--contrast", "x.jsonl", "--sample", 60, "--seed", 1, "--no-null", "--out", "run"
    )
    assert set(load_run("run").table("patching")["pair_id"]) == set(map(str, ids))  # past the default limit of 50
    assert d1.sample(9).texts_a == load_contrast("d2").sample(9).texts_a


@pytest.mark.parametrize("name", ["wide.csv", "keys.jsonl"])
def test_a_sparse_file_takes_memory_in_proportion(name):
    if name == "wide.csv":
        Path(name).write_text(",".join(["text_a", "text_b", *(f"c{n}" for n in range(3000))]) + "\nJa.,Jo." * 3000)
    else:
        write(name, [{"text_a": "Ja.", "text_b": "Jo.", f"c{n}": 1} for n in range(3000)])
    load_contrast("d1")  # imports
    tracemalloc.start()
    assert len(load_contrast(name, quotes="csv")) == 3000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 3000  # a padded table would take eight times that


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_a_file_too_large_for_the_memory_is_refused_for_its_size():
    Path("x.csv").write_text("text_a,text_b\n" + "Jeg vet ikke.,Eg veit ikkje.\n" * 1_000_000)
    script = """
import resource, psutil
from dialoc.experiments.contrasts import main
import dialoc.running.progress
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 150 * 2**20, -1))
main(["import", "x.csv", "--out", "x.jsonl"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "x.csv holds 28 MiB, too much for the memory" in done.stderr
    assert "Traceback" not in done.stderr and [path.name for path in Path().iterdir()] == ["x.csv"]


def test_lists_in_different_orders_are_not_paired():
    lists = {
        "cn": [{"id": n, "q": a} for n, (a, _) in enumerate(PAIRS)],
        "tw": [{"id": 1, "q": "不"}, {"id": 0, "q": "錢"}],
    }
    with pytest.raises(DialocError, match="different orders"):
        load_contrast(write("x.json", lists), columns=["cn.q", "tw.q"])


def test_no_field_is_lost():
    lists = {"data": {"nb": ["Ja.", "Nei."], "nn": ["Jo.", "Nei då."], "label": [0, 1]}}
    assert load_contrast(write("x.json", lists), columns=["data.nb", "data.nn"])[1].columns == {"label": 1}
    others = {"dialect": "Sogn", "A": 1, "a": 2, "raw": "cut \ud83d"}
    row = others | {"forms": {"standard": {"text": "Jeg."}, "dialect": {"text": "Eg."}}}
    load_contrast(write("x.jsonl", [row]), columns=["forms.standard.text", "forms.dialect.text"]).save("y.jsonl")
    assert list(load_contrast("y.jsonl")[0].columns.values()) == list(others.values())


def test_a_sides_name_follows_its_column():
    write("x.jsonl", [{"text_a": "Jeg.", "text_b": "Eg.", "eng": "I.", "lang_a": "nob", "lang_b": "nno"}])
    for columns, names in [(["text_b", "text_a"], ("nno", "nob")), (["text_a", "eng"], ("nob", "eng"))]:
        (pair,) = load_contrast("x.jsonl", columns=columns)
        assert (pair.lang_a, pair.lang_b) == names
