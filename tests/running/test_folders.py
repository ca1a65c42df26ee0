import json
import shlex
import shutil
from pathlib import Path

import pytest

from dialoc import DialocError
from dialoc.results import folders, load_run
from tests.support import command, contents, refused


@pytest.fixture
def base(lengths, tiny):
    return ["lengths", "--model", tiny, "--limit", 4, "--contrast", "d1"]


def cut_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


DAMAGE = {
    "cut table": ("lengths.csv", cut_last_line),
    "edited table": ("findings.csv", lambda path: path.write_text(path.read_text().replace("untested", "found"))),
    "lost table": ("lengths.csv", Path.unlink),
    "cut record": ("run.json", cut_last_line),
    "edited record": ("run.json", lambda path: path.write_text(path.read_text().replace('"seed": 0', '"seed": 1'))),
    "edited key": ("run.json", lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"key": "x"}))),
    "emptied record": ("run.json", lambda path: path.write_text("{}")),
    "lost record": ("run.json", Path.unlink),
    "cut checksums": ("checksums.json", cut_last_line),
    "lost checksums": ("checksums.json", Path.unlink),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_everywhere_and_its_remedy_works(kind, base, capsys):
    command(*base, "--out", "runs/hurt")
    shutil.copytree("runs/hurt", "runs/whole")
    Path("runs/hurt/notes.txt").write_text("mine")
    name, damage = DAMAGE[kind]
    damage(Path("runs/hurt", name))
    with pytest.raises(DialocError, match=f"damaged: {name}"):
        load_run("runs/hurt")
    assert name in refused(capsys, "compare", "runs/hurt", "runs/whole")
    command("report", "runs")
    page = Path("report.html").read_text()
    assert "runs/hurt</b> is left out" in page and page.count('<section id="run-') == 1

    message = refused(capsys, *base, "--out", "runs/hurt")
    assert name in message
    command(*shlex.split(message.partition("anew: dialoc ")[2]))
    assert load_run("runs/hurt").table("lengths").equals(load_run("runs/whole").table("lengths"))
    assert contents("runs/hurt").keys() - contents("runs/whole").keys() == {"notes.txt"}


def test_a_changed_figure_is_named_and_the_tables_still_open(base, capsys):
    command(*base, "--out", "run")
    Path("run/lengths.png").write_bytes(b"another")
    command("report", "run")
    assert "lengths.png changed" in capsys.readouterr().err
    assert "<img" not in Path("report.html").read_text() and "lengths.png is missing" in Path("report.html").read_text()


@pytest.mark.parametrize("name", ["lengths.csv", "findings.csv", "lengths.png", "run.json", "checksums.json"])
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_users_file_with_the_name_of_a_runs_is_never_replaced(name, flags, base, capsys):
    Path("mine/partial").mkdir(parents=True)
    Path("mine/partial/notes.txt").write_text("mine")
    Path("mine", name).write_text('{"format_version": 1}')
    before = contents("mine")
    assert "--out" in refused(capsys, *base, "--out", "mine", *flags)
    assert contents("mine") == before
    Path("mine", name).unlink()
    command(*base, "--out", "mine", "--overwrite")
    command(*base, "--out", "mine", "--overwrite", "--seed", 1)
    assert Path("mine/partial/notes.txt").read_text() == "mine" and load_run("mine").settings["seed"] == 1


def record(key):
    return {"experiment": "x", "key": key, "settings": {}, "model": {}}


def write(folder, key, *names, then=lambda: None):
    with folders.writing(Path(folder), record(key)) as run:
        for name in names:
            path = run.claim(name.partition("/")[0]).parent / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(key)
        then()


def test_a_users_file_in_a_runs_subfolder_is_kept_and_is_never_in_a_later_runs_place():
    write("run", "first", "parts/a", "parts/b", "gone/c")
    Path("run/parts/mine").write_text("mine")
    write("run", "second", "parts/a")
    assert contents("run").keys() == {"run.json", "checksums.json", "parts/a", "parts/mine"}
    assert not Path("run/gone").exists() and not Path("run/.replacement").exists()
    with pytest.raises(DialocError, match="would replace run/parts/mine"):
        write("run", "third", "parts/mine")
    assert load_run("run").record["key"] == "second" and Path("run/parts/mine").read_text() == "mine"


def test_a_file_that_appears_while_a_run_is_unfinished_is_kept():
    with pytest.raises(ZeroDivisionError):
        write("run", "first", "a.csv", then=lambda: 1 / 0)
    Path("run/b.csv").write_text("mine")
    with pytest.raises(DialocError, match="would replace run/b.csv"):
        write("run", "first", "a.csv", "b.csv")
    assert Path("run/b.csv").read_text() == "mine"


def test_an_edited_list_of_files_reaches_nothing_outside_the_folder():
    write("run", "first", "a.csv")
    Path("outside").write_text("mine")
    Path("run/checksums.json").write_text(json.dumps({"run_files": dict.fromkeys(["../outside", "..", "run.json"])}))
    write("run", "second")
    assert Path("outside").read_text() == "mine"


def test_a_folder_has_one_writer():
    with folders.writing(Path("run"), record("k")), pytest.raises(DialocError, match="Another process"):
        folders.writing(Path("run"), record("k")).__enter__()
