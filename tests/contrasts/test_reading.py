import csv
import json
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, strategies as st

from dialoc import DialocError, files, load_contrast
from tests.support import command, data, refused

ROWS = [
    ("Jeg vet ikke, sa hun.", "Eg veit ikkje, sa ho."),
    ('"Kom hit", ropte han; så gikk han.', '"Kom hit", ropte han; så gjekk han.'),
    ("NA", "007"),
    ("To linjer\nher.", "=To liner."),
]


def texts(path, **options):
    return [(pair.text_a, pair.text_b) for pair in load_contrast(path, **options)]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("name", ["d1", "d2", "d3"])
def test_a_starter_set_has_200_usable_pairs_on_the_same_sentences(name, d1):
    contrast = load_contrast(name)
    assert contrast.texts_a == d1.texts_a and len(set(contrast.texts_a)) == len(set(contrast.texts_b)) == 200
    assert all(8 <= len(pair.text_a.split()) <= 30 and not pair.defect for pair in contrast)
    assert "model-written" in json.dumps(contrast.provenance) and "edited_since" not in contrast.provenance


def test_the_papers_files_load_as_they_are():
    for path, count in zip(sorted(data("dia-loc").glob("*.jsonl")), [200, 200, 100], strict=True):
        with path.open(encoding="utf-8") as file:
            assert texts(path) == [(row["text_a"], row["text_b"]) for row in map(json.loads, file)]
        assert len(load_contrast(path)) == count


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("csv", ";"), ("tsv", "\t")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "top",
    [
        [],
        [("text_a", "text_b")],
        [("Bokmål", "Nynorsk")],
        [("My pairs, 2026",), (), (" Text A ", "TEXT_B")],
        [("My pairs", ""), ("Saved:", "today"), ("", ""), ("Bokmål", "Nynorsk"), ("", "")],
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(top, quoting, suffix, delimiter):
    rows = [*top, *ROWS[:2], (), *ROWS[2:], ("", "")]
    assert texts(write_csv(f"x.{suffix}", rows, "utf-8-sig", delimiter=delimiter, quoting=quoting)) == ROWS


def test_a_workbook_with_a_title_and_an_id_column():
    book = openpyxl.Workbook()
    for row in [("Title",), (), ("ID", "nb", "nn"), *((n, *row) for n, row in enumerate(ROWS, 7))]:
        book.active.append(row)
    book.active["C7"].data_type = "s"
    book.save("x.xlsx")
    assert texts("x.xlsx") == ROWS and load_contrast("x.xlsx")[0].id == "7"
    book.create_sheet("More").append(["Jeg vet.", "Eg veit."])
    book.save("x.xlsx")
    with pytest.raises(DialocError, match="--sheet"):
        load_contrast("x.xlsx")
    assert texts("x.xlsx", sheet="More") == [("Jeg vet.", "Eg veit.")]


def test_a_workbook_of_one_column_is_told_so():
    book = openpyxl.Workbook()
    for sentence, _ in ROWS:
        book.active.append([sentence])
    book.save("x.xlsx")
    with pytest.raises(DialocError, match="only one column"):
        load_contrast("x.xlsx")


def test_json_in_its_usual_shapes():
    records = [{"text_a": a, "text_b": b} for a, b in ROWS]
    for value in [
        records,
        {"pairs": records},
        ROWS,
        {"nb": [a for a, _ in ROWS], "nn": [b for _, b in ROWS]},
    ]:
        Path("x.json").write_text(json.dumps(value, indent=1))
        assert texts("x.json") == ROWS


def test_quotes_in_a_corpus_style_tsv_are_text():
    rows = [
        ('"Vi kommer nå.', '"Vi kjem no.'),
        ("Det går bra.", "Det går fint."),
        ('Og takk."', 'Og takk for det."'),
    ]
    Path("x.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows), encoding="utf-8")
    assert texts("x.tsv") == rows
    Path("y.tsv").write_text('Det er bra.\tDet er fint.\n"Vi kommer."\tVi kjem.\n')
    with pytest.raises(DialocError, match="line 2.*--quotes"):
        load_contrast("y.tsv")
    assert texts("y.tsv", quotes="literal")[1][0] == '"Vi kommer."'


cells = st.text(st.sampled_from("abæك ,;\"'\u2028|"), min_size=1, max_size=12).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_a_spreadsheet_writes_comes_back_and_survives_saving(rows, delimiter):
    contrast = load_contrast(write_csv("x.csv", [("text_a", "text_b"), *rows], delimiter=delimiter))
    contrast.save("x.jsonl")
    assert texts("x.csv") == texts("x.jsonl") == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "a,b\nblå,blått\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("x.tsv", "a\tb\nx\ty\n".encode("utf-16"), "not UTF-8"),
        ("x.csv", b"a,b\nJa.,Jo.\nJa, takk.,Jo.\n", "line 3: 3 cells"),
        ("x.csv", b'a,b\nJa.,"Jo.\nNei.,Nei da.\n', "line 2: a quoted cell"),
        ("x.csv", b"nn\nJa.\nDet er fint; vi dreg.\nNei.\nJo.\n", "only one column in 4 of 5 rows"),
        ("x.txt", b"Ja.\nNei.\nDet er fint, sa ho.\n", "only one column"),
        ("x.csv", b"a,b,c\nJa.,Jo.,Yes.\n", "--columns"),
        ("x.csv", b"id,text_a,text_b\n1,x,y\n1,z,w\n", "line 3: the id '1' is also on line 2"),
        ("x.jsonl", b'{"text_a": "x", "text_b": "y"}\n\n{"text_a": "x"}\n', "line 3: 'text_b' is missing"),
        ("x.jsonl", b'{"text_a": "x", "text_b": 7}\n', "line 1: 'text_b' must be text"),
        ("x.jsonl", b"", "no rows"),
        ("x.xlsx", b"not a workbook", "not a readable xlsx"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(name, content, message, capsys):
    Path(name).write_bytes(content)
    assert message in refused(capsys, "contrasts", "import", name, "--out", "out.jsonl")
    assert [path.name for path in Path().iterdir()] == [name]


def test_a_file_past_the_limit_is_refused_unread():
    with Path("x.csv").open("wb") as file:
        file.truncate(files.MAX_INPUT_BYTES + 1)
    with pytest.raises(DialocError, match="over the limit"):
        load_contrast("x.csv")


def test_import_takes_columns_records_its_source_and_keeps_an_existing_file(capsys):
    write_csv("x.csv", [("en", "Bokmål", "Nynorsk"), ("I know.", "Jeg vet.", "Eg veit.")])
    base = ["contrasts", "import", "x.csv", "--out", "x.jsonl", "--columns", "bokmål"]
    assert "Did you mean 'Nynorsk'" in refused(capsys, *base, "nynorks")
    command(*base, "nynorsk", "--licence", "CC0")
    assert texts("x.jsonl") == [("Jeg vet.", "Eg veit.")]
    provenance = load_contrast("x.jsonl").provenance
    assert provenance["licence"] == "CC0" and provenance["sources"][0]["sha256"] == files.file_digest(Path("x.csv"))
    assert "--overwrite" in refused(capsys, *base, "en")


def test_the_package_needs_no_torch():
    script = "import sys; from dialoc.contrasts import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
