"""Figures of a task, and its view."""

from collections.abc import Iterable, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour.group_view import draw_groups, findings_of_groups
from dialoc.behaviour.task_claims import EVERY_TEMPLATE, SIDES, is_guise, overall, task_findings
from dialoc.results import Finding, Run, View, drawing
from dialoc.results.model_differences import by_intervals
from dialoc.results.views import by_claims, stacked, topics_beside, with_intervals

_TYPOS = "typing errors"
_PAIRS_SHOWN = 6


def _draw_accuracy(axes: Axes, table: pd.DataFrame) -> None:
    row, each = overall(table).iloc[0], table[table["template"] != EVERY_TEMPLATE]
    for place, (side, colour) in enumerate(zip(SIDES, [*drawing.PALETTE[:2], drawing.GREY], strict=True)):
        drawing.dots(axes, overall(table), f"accuracy_{side}", [place], color=colour)
        if len(each):
            label = "one template" if side == "a" else None
            axes.plot(each[f"accuracy_{side}"], [place] * len(each), "|", color="black", label=label)
    drawing.no_effect(axes, row.most_frequent, label="the most frequent answer")
    axes.set_yticks(range(len(SIDES)), [row.name_a, row.name_b, f"{row.name_a}\nwith {_TYPOS}"])
    axes.set(xlabel="Share of right answers, with 95% interval", xlim=(-0.02, 1.02), ylim=(len(SIDES) - 0.4, -0.6))


def _draw_guise(axes: Axes, table: pd.DataFrame) -> None:
    rows, each = overall(table), table[table["template"] != EVERY_TEMPLATE]
    first, place = rows.iloc[0], {choice: number for number, choice in enumerate(rows["choice"])}
    heights = rows["choice"].map(place)
    drawing.dots(axes, rows, "relative", heights - 0.12, color=drawing.PALETTE[1], label=first.name_b)
    drawing.dots(axes, rows, "typos", heights + 0.12, color=drawing.GREY, marker="s", label=_TYPOS)
    if len(each):
        axes.plot(each["relative"], each["choice"].map(place) - 0.12, "|", color="black", label="one template")
    drawing.no_effect(axes)
    axes.set_yticks(list(place.values()), [choice.strip() for choice in place])
    axes.set(xlabel=f"Change from {first.name_a} beside the mean choice, in nats", ylim=(len(place) - 0.4, -0.6))


def draw_task(axes: Axes, table: pd.DataFrame) -> None:
    (_draw_guise if is_guise(table) else _draw_accuracy)(axes, table)


def draw(run: Run) -> None:
    draw_groups(run)
    table = run.table("scores")
    height = max(2.8, 1.5 + 0.3 * table["choice"].nunique()) if is_guise(table) else 2.8
    size = (7.5, 0.5 + height * table["contrast"].nunique())
    for axes, _, rows in drawing.facets(run, "task", f"The task in {run.model_name}", table, columns=1, size=size):
        draw_task(axes, rows)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def summary(run: Run) -> pd.DataFrame:
    table = run.table("scores")
    if is_guise(table):
        rows = overall(table)
        shown = {"log-ratio, second over first": "log_ratio", "beside the mean choice": "relative", _TYPOS: "typos"}
        return rows[["contrast", "choice"]].assign(
            **{name: with_intervals(rows, column) for name, column in shown.items()}
        )
    shown = {"right in the first": "accuracy_a", "in the second": "accuracy_b", f"with {_TYPOS}": "accuracy_typos"}
    counts = {
        "most frequent": "most_frequent",
        "only in the first": "lost",
        "only in the second": "gained",
        "McNemar's p": "mcnemar_p",
    }
    return table[["contrast", "template", "pairs"]].assign(
        **{name: with_intervals(table, column) for name, column in shown.items()},
        **{name: table[column] for name, column in counts.items()},
    )


def samples(run: Run) -> pd.DataFrame:
    """The first pairs of each contrast, in the first template."""
    prompts = run.table("prompts").query("template == 1")
    shown = prompts.groupby("contrast", sort=False).head(_PAIRS_SHOWN * len(SIDES))
    return shown[
        [name for name in ("contrast", "pair_id", "side", "prompt", "reply", "answer", "right") if name in shown]
    ]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    tables = {label: run.table("scores") for label, run in runs.items()}
    out.write_table("comparison", stacked(runs, "scores"))
    parts = [(label, *group) for label, table in tables.items() for group in table.groupby("contrast", sort=False)]
    size = (7.5, 0.5 + 2.4 * len(parts))
    with drawing.figure(out, "comparison", "The task across models", len(parts), size=size, sharex=True) as grid:
        for (axes,), (label, name, rows) in zip(grid, parts, strict=True):
            draw_task(axes, rows)
            axes.set_title(f"{label}: {name}")
        grid[0, 0].legend(loc="upper left", bbox_to_anchor=(1, 1))


def differences(runs: Mapping[str, Run]) -> Iterable[Finding]:
    """A matched-guise finding is about each model's own strongest choice, so it cannot be compared."""
    return by_intervals(runs, {}) if any(is_guise(run.table("scores")) for run in runs.values()) else by_claims(runs)


VIEW = View(
    topic=topics_beside(__file__)["task"],
    findings=lambda run: [*task_findings(run.table("scores")), *findings_of_groups(run)],
    draw=draw,
    summary=summary,
    compare=compare,
    differences=differences,
    samples=samples,
)
