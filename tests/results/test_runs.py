import csv
import json

import pandas as pd
import pytest

from dialoc import DialocError
from dialoc.results import folders, load_run


@pytest.mark.parametrize("last", ["كم", "a stray\rreturn"])
def test_text_survives_a_table_and_is_never_a_formula(last, tmp_path):
    texts = ["007", "NA", "", "=1+1", "'=1", "-x", "@a", 'say "hi",\nyes', last]
    frame = pd.DataFrame({"text": texts, "value": [-0.1 * n for n in range(8)] + [None]})
    with folders.writing(tmp_path / "run", {"experiment": "x", "key": "k", "settings": {}, "model": {}}) as run:
        run.write_table("t", frame)
    pd.testing.assert_frame_equal(load_run(tmp_path / "run").table("t"), frame)
    with (tmp_path / "run/t.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert len(rows) == len(texts) + 1 and not any(row[0].startswith(("=", "-", "@")) for row in rows)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(DialocError, match="Upgrade dialoc"):
        load_run(tmp_path)
