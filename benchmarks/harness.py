"""A benchmark's scores and time, beside lm-evaluation-harness on the same prompts."""

import json
import subprocess
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, stock_model, timed

import dialoc
from dialoc import behaviour
from dialoc.models.tokens import leading_tokens, start_tokens

IN_THE_HARNESS = """
import json, sys, time
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

job = json.load(sys.stdin)
model = HFLM(job["model"], device=job["device"], dtype="float32", batch_size=job["batch"], add_bos_token=False)
found = []
for asked in job["requests"]:
    requests = [Instance("loglikelihood", {}, tuple(both), number) for number, both in enumerate(asked)]
    model.loglikelihood(requests[:2], disable_tqdm=True)  # warm-up
    start = time.perf_counter()
    scores = [score for score, _ in model.loglikelihood(requests, disable_tqdm=True)]
    found.append([time.perf_counter() - start, scores])
print(json.dumps(found))
"""


@dataclass
class Settings:
    python: str
    """The Python of an environment that has lm-eval."""
    contrast: tuple[str, ...]
    """Files with the columns choice1, choice2, question and label, as `contrasts import` makes of COPA's."""
    model: str = "gpt2"
    pairs: int = 30
    shots: tuple[int, ...] = (0, 2)
    batch: int = 16
    """The harness's."""
    device: str = "auto"


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model, rows, requests = hooked_twin(stock, tokenizer), [], []
    ask = partial(
        behaviour.task, model, answer="label", choices=["{choice1}", "{choice2}"], template="{text} The {question}:"
    )
    start = tokenizer.decode(leading_tokens(tokenizer) or start_tokens(tokenizer))
    for name in settings.contrast:
        contrast = dialoc.load_contrast(name).sample(settings.pairs)
        ask(contrast[:2], label_base=0)  # warm-up
        for shots in settings.shots:
            seconds, found = timed(partial(ask, contrast, shots=shots))
            asked = found.table.merge(found.prompts, on=["pair_id", "side", "template"])
            requests.append([(start + row.prompt, f" {row.choice}") for row in asked.itertuples()])
            rows.append((f"{contrast.name}, {shots} shots", seconds, asked["logprob"]))
    job = {"model": stock.name_or_path, "device": str(stock.device), "batch": settings.batch, "requests": requests}
    line = [settings.python, "-c", IN_THE_HARNESS]
    printed = subprocess.run(line, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"{settings.model}, float32, {settings.pairs} pairs; {describe(stock)}")
    for (name, seconds, ours), (took, theirs) in zip(rows, json.loads(printed.splitlines()[-1]), strict=True):
        gap = np.abs(ours - theirs).max()
        print(f"{name}: {seconds:.1f} s, against {took:.1f} s: {took / seconds:.1f}x; largest gap {gap:.0e} nats")


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
