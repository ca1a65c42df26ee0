"""The README's figures, measured again on the real models and data."""

import re
from pathlib import Path

import pytest

from dialoc.results import load_run
from tests.support import command, data, downloaded

README = " ".join((Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8").split())
pytestmark = [pytest.mark.slow, pytest.mark.long]


def cells(first):
    return [
        cell.strip() for cell in re.search(rf"\| {re.escape(first)} \|((?:[^|]+\|){{3}})", README)[1].split("|")[:3]
    ]


def built(corpus, *varieties):
    options = ["--corpus", corpus, "--corpus-path", data(corpus), "--varieties", *varieties]
    command("contrasts", "build", "parallel", *options, "--out", "pairs.jsonl")
    return "pairs.jsonl"


def outcome(run, claim):
    return run.findings().set_index("claim").loc[claim]


def test_four_heads_of_gpt2_carry_british_spelling():
    downloaded("gpt2")
    options = ["--contrast", built("ntrex", "en-US", "en-GB"), "--cues", 2, "--component", "head", "--top", 1]
    command("circuit", "--model", "gpt2", *options, "--out", "run")
    found = outcome(load_run("run"), "circuit recovers")
    quoted = re.search(r"carry ([\d.]+) of that shift. Four random heads carry ([\d.]+)\.", README).groups()
    assert found.outcome == "found" and "top 4 heads of 144" in found.sentence
    assert [found.value, found.control_value] == pytest.approx(list(map(float, quoted)), abs=0.006)


@pytest.mark.parametrize("row", ["British spelling, against American", "Low German, against German"])
def test_smollm2_picks_the_second_varietys_word_as_often_as_the_table_says(row):
    downloaded("smollm2-360m")
    contrast = "spelling" if "British" in row else built("tatoeba", "deu", "nds")
    options = ["--contrast", contrast, "--sample", 60, "--cues", 3, "--longest", 100]
    command("gap", "--model", "smollm2-360m", *options, "--out", "run")
    run = load_run("run")
    rates = run.table("rates").set_index("cue")["rate"][["a", "noise", "b"]]
    assert (100 * rates).tolist() == pytest.approx([float(cell.strip("*%")) for cell in cells(row)], abs=1.1)
    assert (outcome(run, "follows cue").outcome == "found") == ("**" in cells(row)[2])


def test_the_smallest_model_commits_at_the_layers_of_the_table():
    downloaded("smollm2-135m")
    files = sorted(data("dia-loc").glob("*.jsonl"))
    command("patching", "--model", "smollm2-135m", "--contrast", *files, "--protocol", "paper", "--out", "run")
    run = load_run("run")
    layers, findings = run.table("commit_layers").query("threshold == 0.5"), run.findings()
    for number, name in enumerate(["Nynorsk (D1)", "English (D2)", "A paraphrase (D3)"]):
        row, bold = layers.iloc[number], "**" * (findings["outcome"][number] == "found")
        assert cells(name)[0] == f"{bold}{row.layer}{bold} [{row.null_layer}]"
