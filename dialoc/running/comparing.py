"""Putting runs side by side."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from dialoc import files
from dialoc.errors import DialocError
from dialoc.results import Run, compare, folders
from dialoc.results.compare import METHOD_VERSION
from dialoc.results.findings import findings_table
from dialoc.results.sides import languages_in, varieties_in
from dialoc.results.views import view_of
from dialoc.running import console


def compare_runs(compared: Sequence[Run], out: Path | None, *, overwrite: bool, refresh: bool = False) -> Run:
    """With `refresh`, the comparison is a by-product of the runs, and replaces whatever other run `out` holds."""
    by_label = compare.labelled(compared)
    sources = [[label, run.record["key"]] for label, run in by_label.items()]
    keys = [files.digest(sources), *(files.digest([sources, number]) for number in range(2, METHOD_VERSION + 1))]
    out = out or Path("runs", f"comparison-{keys[-1][:8]}")
    if any(out.resolve() == run.path.resolve() for run in compared):
        raise DialocError(f"--out {out} is one of the runs to compare. Choose another folder.")
    command = shlex.join(["dialoc", "compare", *(str(run.path) for run in compared)])
    try:
        earlier = folders.earlier_run(out, lambda run: run.record["key"] in keys, command, overwrite=overwrite)
    except DialocError:
        if not refresh:
            raise
        earlier = folders.earlier_run(out, lambda run: False, command, overwrite=True)
    if earlier and earlier.record["finished"]:
        console.say_finished(earlier, keys[-1], command)
        return earlier
    record = {
        "experiment": "compare",
        "key": keys[-1],
        "identity": {"method_version": METHOD_VERSION, "inputs": dict(sources)},
        "settings": {"runs": [str(run.path) for run in compared]},
        "model": {"name": ", ".join(by_label)},
        "command": command,
        "compared": compared[0].experiment,
        "variant": {
            name: compared[0].settings.get(name, usual) for name, usual in view_of(compared[0]).variants.items()
        },
        "languages": {name: codes for run in compared for name, codes in languages_in(run).items()},
        "varieties": varieties_in(compared[0]),
        "differences": compare.differences(by_label),
    }
    with folders.writing(out, record, lambda run: run.record["key"] in keys) as run:
        view = view_of(compared[0])
        run.write_table("findings", findings_table(compare.findings(by_label)))
        view.compare(by_label, run)
        if "summary" not in run.tables:
            run.write_labelled("summary", "model", {label: view.summary(each) for label, each in by_label.items()})
    return run
