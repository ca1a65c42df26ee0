"""A whole analysis in one module: is side b cut into more tokens than side a?"""

import numpy as np
import pandas as pd

from dialoc import work
from dialoc.results import drawing
from dialoc.results.findings import Estimate, finding
from dialoc.results.views import View
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.inputs import read_contrasts
from dialoc.running.settings import ContrastSettings


def extra_tokens(model, pair):
    return {"extra": np.array([len(model.tokenize(pair.text_b)) - len(model.tokenize(pair.text_a))])}


def prepare(settings):
    contrasts = read_contrasts(settings.contrast, settings.limit)

    def analyse(context):
        pairs = [(contrast.name, pair) for contrast in contrasts for pair in contrast]
        steps = work.steps("Counting", range(len(pairs)), lambda n: extra_tokens(context.model(), pairs[n][1]), key=())
        rows = [(name, pair.id, step["extra"][0]) for (name, pair), step in zip(pairs, steps, strict=True)]
        context.run.write_table("lengths", pd.DataFrame(rows, columns=["contrast", "pair_id", "extra"]))

    return Experiment(settings, contrasts, analyse)


def findings(run):
    for contrast, extra in run.table("lengths").groupby("contrast")["extra"]:
        yield finding(
            contrast, "is longer", "b takes {value:.1f} more tokens. That is not tested.", Estimate(extra.mean())
        )


def draw(run):
    with drawing.figure(run, "lengths", "Extra tokens") as ((axes,),):
        axes.hist(run.table("lengths")["extra"])


VIEW = View(findings=findings, draw=draw)
ANALYSIS = Analysis(
    name="lengths", purpose="count tokens", settings=ContrastSettings, prepare=prepare, view=__name__, method_version=1
)
