"""A study that has every kind of section, two models and a failed part."""

import copy
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from placebos import language

from tests.support import command

CHOICES, TEMPLATE = language.COMMON[2:4], " ".join(language.COMMON[4:7])


def save_inputs():
    faded = copy.deepcopy(language.trained_weights())
    faded.model.layers[0].self_attn.o_proj.weight.data *= 0.8
    for name, weights in {"knowing": language.trained_weights(), "faded": faded}.items():
        weights.save_pretrained(name)
        language.tokenizer().save_pretrained(name)
    random = np.random.default_rng(0)
    pairs = language.varieties(random, 100)
    sides = pd.DataFrame({"Uplandish": pairs.texts_a, "Coastal": pairs.texts_b})
    sides.assign(kind=["north", "south"] * 50, answer=CHOICES * 50).to_csv("pairs.csv", index=False)
    sides[:20].to_csv("guise.csv", index=False)
    sides.assign(Odd=language.garbled(random, pairs.texts_b, 0.4)).to_csv("three.csv", index=False)
    language.varieties(random, 150, "single", differences=1).save("single.jsonl")
    Path("filler.txt").write_text("".join(f"{language.sentence_pair(random, 0)[0]}\n" for _ in range(30)))


def run_study():
    """In the working folder. The report is `study/report.html`."""
    save_inputs()
    text = Path(__file__).with_suffix(".toml").read_text().replace("TEMPLATE", TEMPLATE)
    Path("whole.toml").write_text(text.replace("CHOICE_1", CHOICES[0]).replace("CHOICE_2", CHOICES[1]))
    with pytest.raises(SystemExit), mock.patch("dialoc.decoupling.probing._doubt", return_value=""):
        command("study", "whole.toml")
