import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from placebos import language

from dialoc import DialocError
from dialoc.decoupling import Arm, Recipe, probing, training
from dialoc.results import load_run
from tests.decoupling.support import trained
from tests.support import command

QUICK = ["--seeds", 0, "--max-steps", 2, "--track-sentences", 0, "--comet", "off", "--test-pairs", 2]


@pytest.mark.usefixtures("brief_outputs")
@pytest.mark.parametrize(
    ("flags", "weight"), [([], None), (["--protocol", "paper"], 1e-4), (["--penalty-weight", 1e-4], 1e-4)]
)
def test_the_default_dose_is_a_share_and_the_papers_is_kept_on_request(flags, weight, tiny):
    command("decoupling", "--model", tiny, *QUICK, "--train-pairs", 10, "--arms", "online", *flags, "--out", "run")
    run = load_run("run")
    (row,), share = (
        run.table("scores").query("arm == 'online'")[:1].itertuples(),
        run.table("steps")["gradient_share"][0],
    )
    if weight:
        assert row.penalty_weight == weight and share < 0.005
    else:
        assert row.penalty_share == 0.1 and 0.05 < share < 0.2 and "hardly act" not in str(run.record["warnings"])
    assert (Recipe().share, Recipe(protocol="paper").share, Recipe(penalty_weight=1e-4).share) == (0.1, None, None)


@pytest.mark.usefixtures("brief_outputs")
@pytest.mark.parametrize(("is_noise", "doses"), [(False, []), (True, []), (True, ["--penalty-share", 0.1, 1])])
def test_an_arm_is_trained_only_if_its_probe_beats_chance(is_noise, doses):
    random = np.random.default_rng(0)
    pairs = language.varieties(random, 160)
    pairs = language.swapped_at_random(random, pairs) if is_noise else pairs
    pd.DataFrame({"Uplandish": pairs.texts_a, "Coastal": pairs.texts_b}).to_csv("pairs.csv", index=False)
    for part in (language.trained_weights(), language.tokenizer()):
        part.save_pretrained("knowing")
    command("decoupling", "--model", "knowing", "--corpus", "pairs.csv", *QUICK, *doses, "--out", "run")
    run = load_run("run")
    assert set(run.table("steps")["system"]) == ({"baseline"} if is_noise else {"baseline", "online", "random"})
    claims = run.findings().query("claim in ('penalty acts', 'gains')")
    assert set(claims["claim"]) == {"penalty acts", "gains"}
    assert claims["sentence"].str.contains("no better than chance").all() == is_noise
    assert not is_noise or set(claims["outcome"]) == {"untested"}
    command("report", "run", "--latex", "tables")
    in_table = re.findall(r"Translation by (\S+),", Path("tables/main-results.csv").read_text(encoding="utf-8"))
    in_sentences = re.findall(r": (online\S*) ", " ".join(claims.query("claim == 'gains'")["sentence"]))
    assert in_table and sorted(in_table) == sorted(in_sentences)


def test_only_what_follows_a_probe_at_chance_is_held_back(task, monkeypatch):
    monkeypatch.setattr(probing, "_doubt", lambda probe, step: "at chance")
    for arm in ("online", "static", Arm("doubled", lambda seen: 2 * seen.projection())):
        with pytest.raises(DialocError, match="is not trained: at chance"):
            trained(task, "refused", arm=arm)
    point = "blocks.1.hook_resid_post"
    for number, arm in enumerate(
        ["baseline", "random", Arm("small", lambda seen: seen[point].norm(dim=-1), points=point)]
    ):
        assert len(trained(task, f"run-{number}", arm=arm, max_steps=2)[1].steps) == 2

    monkeypatch.setattr(probing, "_doubt", lambda probe, step: "at chance" * (step == 4))
    first, second, third, _ = (aim["subspace"] for aim in trained(task, "later")[1].aims)
    assert first != second == third


def test_training_stays_on_the_models_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    arguments = training._arguments(Recipe(), 1, "float32", torch.device("cuda:1"), Path("run"))
    assert arguments.device == arguments.distributed_state.device == chosen[-1] == torch.device("cuda:1")
    training._arguments(Recipe(), 1, "float32", torch.device("cpu"), Path("run"))  # the libraries' state is global


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_trains_alone(tiny):
    command("decoupling", "--model", tiny, *QUICK, "--train-pairs", 10, "--device", "cuda:1", "--out", "run")
    assert torch.cuda.max_memory_allocated(1) > 0 == torch.cuda.memory_allocated(0)
