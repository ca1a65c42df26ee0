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
from dialoc.registry import analyses
from dialoc.results import cells
from dialoc.results.runs import Run
from dialoc.results.views import View, variant_of, view_of

_SIGNATURE = b'<meta name="generator" content="dialoc">'
_MOST_SAMPLE_ROWS = 60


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


def _title(run: Run, view: View) -> str:
    kind = f"Comparison of {run.record['compared']}" if "compared" in run.record else run.experiment.capitalize()
    variants = [value for name, value in variant_of(run).items() if value != view.variants[name]]
    if run.settings.get("chat"):
        variants.append("as a chat")
    if run.settings.get("protocol", "controlled") != "controlled":
        variants.append(f"{run.settings['protocol']} protocol")
    return f"{', '.join([view.title or kind, *variants])}: {run.model_name}"


def _warnings(run: Run, figures: Mapping[str, str]) -> list[str]:
    warnings, analysis = list(run.record.get("warnings", [])), analyses().get(run.experiment)
    if analysis and run.method_version < analysis.method_version:
        warnings.append("This run was made with an older version of the method, and is shown as it was.")
    lost = [name for name in run.record["files"] if name.endswith(".png") and Path(name).stem not in figures]
    return warnings + [f"The figure {name} is missing or was changed, and is left out." for name in lost]


def _section(number: int, run: Run) -> dict[str, Any]:
    view, stem = view_of(run), f"{number}-{run.experiment}"
    published, samples = view.published(run), view.samples(run)
    # A comparison can have a summary table beside its headline.
    details = [*view.details, "summary"] if "headline" in run.record and "summary" in run.tables else view.details
    figures = {name: base64.b64encode(png).decode() for name, png in run.figures.items()}
    return {
        "anchor": f"run-{number}",
        "title": _title(run, view),
        "findings": run.findings().to_dict("records"),
        "warnings": _warnings(run, figures),
        "record": run.record,
        "summary": _Table(f"{stem}-{'headline' if 'summary' in details else 'summary'}", run.headline),
        "details": {name: _Table(f"{stem}-{name}", run.table(name)) for name in details if name in run.tables},
        "paper": published and published[0],
        "published": published and _Table(f"{stem}-published", published[1]),
        "samples": None if samples is None else _Table(f"{stem}-samples", samples[:_MOST_SAMPLE_ROWS]),
        "figures": figures,
        "features": view.features(run),
        "features_title": view.features_title,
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
    datasets = {(name, about["sha256"]): about for run in runs for name, about in run.datasets.items()}
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    content = {"title": title, "sections": sections, "datasets": datasets, "failures": failures or {}}
    files.write_bytes(out, templates.get_template("report.html").render(content).encode())
    for section in sections if latex else ():
        for table in filter(None, [section["summary"], section["published"], *section["details"].values()]):
            files.write_bytes(Path(str(latex), f"{table.name}.tex"), table.latex.encode())
