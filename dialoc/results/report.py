"""One self-contained HTML page for any number of runs."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from dialoc import files
from dialoc.errors import DialocError
from dialoc.results import cells
from dialoc.results.published import beside_published
from dialoc.results.runs import Run
from dialoc.results.views import view_of

_SIGNATURE = b'<meta name="generator" content="dialoc">'
_SAMPLES = 2  # of each system or setting
_MOST_SAMPLE_ROWS = 60
_MOST_FEATURES = 20
# Tables that are short enough to print whole.
_DETAILS = ("order", "overlap", "tests", "quality", "differences", "codelengths")


@dataclass(frozen=True)
class _Table:
    name: str  # of its LaTeX file
    frame: pd.DataFrame

    @property
    def rows(self) -> list[list[tuple[str, bool]]]:
        return [list(zip(row, cells.numeric_columns(self.frame), strict=True)) for row in cells.text_rows(self.frame)]

    @property
    def head(self) -> list[tuple[str, bool]]:
        return list(zip(self.frame, cells.numeric_columns(self.frame), strict=True))

    @property
    def latex(self) -> str:
        return cells.latex(self.frame)


def _samples(run: Run) -> pd.DataFrame | None:
    """The first rows of each kind: nothing is picked for its looks."""
    if "outputs" in run.tables:
        rows = (
            run.table("outputs")
            .query("system != 'copy'")
            .groupby(["source", "target", "system"], sort=False)
            .head(_SAMPLES)
        )
        return rows.sort_values(["source", "target", "pair_id"])[["system", "text", "output", "reference"]][
            :_MOST_SAMPLE_ROWS
        ]
    if "samples" in run.tables:
        rows = run.table("samples").query("side == 'a'")
        rows = rows.groupby(["contrast", "direction", "layer", "strength"], sort=False, dropna=False).head(1)
        return rows[["contrast", "direction", "layer", "strength", "prompt", "continuation"]][:_MOST_SAMPLE_ROWS]
    return None


def _features(run: Run) -> list[dict[str, Any]]:
    if "feature_sentences" not in run.tables:
        return []
    tokens, sides, found = run.table("feature_tokens"), run.table("feature_sides"), []
    for feature, rows in list(run.table("feature_sentences").groupby("feature", sort=False))[:_MOST_FEATURES]:
        rows, own = (
            rows.assign(shade=rows["activation"] / rows["activation"].max()),
            tokens[tokens["feature"] == feature],
        )
        found.append(
            {
                "number": feature,
                "sides": sides[sides["feature"] == feature].to_dict("records"),
                "tokens": {kind: list(each["token"]) for kind, each in own.groupby("kind")},
                "sentences": [sentence.to_dict("records") for _, sentence in rows.groupby("example")],
            }
        )
    return found


def _figure(run: Run, name: str) -> str:
    try:
        return base64.b64encode((run.path / Path(name).name).read_bytes()).decode()
    except OSError as error:
        raise DialocError(f"{run.path} has lost its figure {name}. Repeat the run with --overwrite.") from error


def _section(number: int, run: Run) -> dict[str, Any]:
    view, stem = view_of(run), f"{number}-{run.experiment}"
    published, samples = beside_published(run), _samples(run)
    kind = f"Comparison of {run.record['compared']}" if run.experiment == "compare" else run.experiment.capitalize()
    variant = [
        str(run.settings[key])
        for key, usual in [("at", "last"), ("component", "resid")]
        if run.settings.get(key, usual) != usual
    ]
    variant += ["paper protocol"] * (run.settings.get("protocol") == "paper")
    return {
        "anchor": f"run-{number}",
        "title": f"{'SAE' if kind == 'Sae' else ', '.join([kind, *variant])}: {run.model_name}",
        "findings": view.findings(run),
        "record": run.record,
        "summary": _Table(f"{stem}-summary", view.summary(run)),
        "details": {name: _Table(f"{stem}-{name}", run.table(name)) for name in _DETAILS if name in run.tables},
        "paper": published and published[0],
        "published": published and _Table(f"{stem}-published", published[1]),
        "samples": None if samples is None else _Table(f"{stem}-samples", samples),
        "figures": {Path(name).stem: _figure(run, name) for name in run.record["files"] if name.endswith(".png")},
        "features": _features(run),
    }


def check_replaceable(out: Path) -> None:
    if out.is_dir() or (out.exists() and _SIGNATURE not in out.read_bytes()[:1000]):
        raise DialocError(f"{out} exists and is not a dialoc report. Choose another --out.")


def write_report(
    runs: Sequence[Run],
    out: Path,
    *,
    title: str = "dialoc report",
    failures: Mapping[str, str] | None = None,
    latex: Path | None = None,
) -> None:
    check_replaceable(out)
    sections = [_section(number, run) for number, run in enumerate(runs, 1)]
    datasets = {
        (name, d["sha256"]): d for run in runs for name, d in run.record.get("data", {}).items() if "audit" in d
    }
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(
        "report.html"
    )
    files.write_bytes(
        out, template.render(title=title, sections=sections, datasets=datasets, failures=failures or {}).encode()
    )
    for section in sections if latex else ():
        for table in filter(None, [section["summary"], section["published"], *section["details"].values()]):
            files.write_bytes(Path(str(latex), f"{table.name}.tex"), table.latex.encode())
