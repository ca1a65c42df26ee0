"""A whole analysis in one module: is side b cut into more tokens than side a?"""

import numpy as np
import pandas as pd

from dialoc import work
from dialoc.contrasts.units import units_of
from dialoc.inference import Units
from dialoc.results import View, claim, drawing, verdict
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
        table = pd.DataFrame(rows, columns=["contrast", "pair_id", "extra"])
        context.run.write_table("lengths", table.assign(unit=[unit for each in contrasts for unit in units_of(each)]))

    return Experiment(settings, contrasts, analyse)


@claim(
    "is longer", question=2, control="The same pairs with their sides swapped at random.", compared="the extra tokens"
)
def is_longer(contrast, rows):
    units = Units.of(rows)
    extra, p = units.mean(rows["extra"]), units.swap_p(rows["extra"])
    found = p < 0.05 and extra.low > 0 if units.are_enough else None
    return verdict(contrast, "b takes {estimate:.1f} more tokens.", extra, found, control=("no difference", 0))


def findings(run):
    return [is_longer(contrast, rows) for contrast, rows in run.table("lengths").groupby("contrast")]


def draw(run):
    with drawing.figure(run, "lengths", "Extra tokens") as ((axes,),):
        axes.hist(run.table("lengths")["extra"])


VIEW = View(findings=findings, draw=draw)
ANALYSIS = Analysis(
    name="lengths", purpose="count tokens", settings=ContrastSettings, prepare=prepare, view=__name__, method_version=1
)
