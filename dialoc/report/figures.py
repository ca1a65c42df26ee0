"""A run's figures, each with a version for a phone."""

import base64
import io
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.image import imread

from dialoc.report.answers import is_older
from dialoc.report.tables import Table
from dialoc.results import Run, drawing
from dialoc.results.narrow import Sketch
from dialoc.results.views import view_of

_LEGIBLE = 85  # pixels an inch, at which the smallest labels are 9 pixels high


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    alt: str
    png: bytes
    narrow_png: bytes | None
    table: Table | None
    is_folded: bool

    @property
    def addresses(self) -> list[str]:
        """The wide version's, and any narrow one's."""
        return [f"data:image/png;base64,{base64.b64encode(png).decode()}" for png in (self.png, self.narrow_png) if png]

    @property
    def legible_width(self) -> int:
        """In pixels. On a narrower screen, a figure without a narrow version scrolls."""
        width = imread(io.BytesIO(self.png)).shape[1]
        return round(width / drawing.STYLE["savefig.dpi"] * _LEGIBLE)


def narrow_versions(run: Run, others: Sequence[Run]) -> dict[str, bytes]:
    """Drawn from the run's tables, or for a comparison from its runs', if those are among the `others`."""
    by_key, keys = {other.record["key"]: other for other in others}, run.other_inputs
    compared = {label: by_key.get(key) for label, key in keys.items()} if "compared" in run.record else {}
    sources = {label: source for label, source in compared.items() if source and not is_older(source)}
    if is_older(run) or len(sources) < len(compared) or not run.figures:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        sketch = Sketch(run, Path(folder))
        if sources:
            view_of(next(iter(sources.values()))).compare(sources, sketch)
        else:
            view_of(run).draw(sketch)
        return {path.stem: path.read_bytes() for path in Path(folder).glob("*.png")}
