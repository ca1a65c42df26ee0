"""A report with every kind of section, two models and a failed part, in a real browser."""

import base64
import io
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from placebos import language

from dialoc.registry import analyses
from dialoc.report import PROSE
from dialoc.results import drawing, narrow
from dialoc.results.opening import find_runs
from dialoc.results.views import topic_of
from dialoc.running import driver
from tests.results.browser import download, each, opened, unfold
from tests.results.every_section import run_study, save_inputs
from tests.support import command, refused

pytestmark = [pytest.mark.slow, pytest.mark.long]
A4_TEXT_WIDTH = 680  # pixels, within margins of 15 mm


@pytest.fixture(scope="session")
def folder(tmp_path_factory, worker_id):
    """The workers share one study."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "every-section"
    with FileLock(f"{shared}.lock"), pytest.MonkeyPatch.context() as patch:
        if not shared.exists():
            shared.mkdir()
            patch.chdir(shared)
            patch.setenv("DIALOC_CACHE", str(shared / "cache"))
            run_study()
    return shared


@pytest.fixture
def report(folder):
    return folder / "study/report.html"


def pixels(address):
    return imread(io.BytesIO(base64.b64decode(address.partition(",")[2])))[..., :3]


def test_the_first_screen_has_five_short_answers_and_one_picture(report, folder):
    assert {run.experiment for run in find_runs([folder / "study"])[0]} == {*analyses(), "compare"}
    with opened(report) as page:
        answers = page.locator("#findings .answer > span:last-child")
        assert each(page, "#findings .answer > span:last-child", "it.offsetHeight < 30") == [True] * 5
        terms = "|".join(filter(None, (about["pattern"] for about in PROSE["glossary"].values())))
        assert not re.search(rf"\b({terms})\b", " ".join(answers.all_inner_texts()))
        assert each(page, "#findings img", "it.getBoundingClientRect().bottom <= 800") == [True]
        assert "One part is left out" in page.inner_text("#findings")
        assert "no model folder ./missing" in page.inner_text("#left-out")
        used = " ".join(page.locator(".used").all_inner_texts())
        assert all(how in used for how in ("the first 40 of 100", "50 of 100 pairs, drawn", "all 100", "one of 100"))


def test_on_a_phone_every_figure_is_legible(report):
    with opened(report, width=375) as page:
        unfold(page)
        page.wait_for_function("[...document.images].every(image => image.complete)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        scales = np.array(each(page, "img", "it.getBoundingClientRect().width / it.naturalWidth"))
        assert len(scales) > 50 and (scales * drawing.STYLE["savefig.dpi"] * 8 / 72).min() >= 9
        widths = each(page, "picture img", "it.naturalWidth")
        assert set(widths) == {narrow.WIDTH * drawing.STYLE["savefig.dpi"]} and len(scales) - len(widths) <= 5
        for address in set(each(page, "source", "it.srcset")):
            assert pixels(address)[:, [0, -1]].min() > 0.9, "something is cut off at an edge"


def test_in_print_no_column_is_cut_and_the_shading_stays(report):
    with opened(report, width=A4_TEXT_WIDTH, color_scheme="dark") as page:
        unfold(page)
        page.emulate_media(media="print")
        assert max(each(page, "th, td, img, pre", "it.getBoundingClientRect().right")) <= A4_TEXT_WIDTH
        assert set(each(page, ".shade", "getComputedStyle(it).printColorAdjust")) == {"exact"}
        assert len(set(each(page, ".shade", "getComputedStyle(it).backgroundColor"))) > 10
        assert each(page, "body", "getComputedStyle(it).backgroundColor") == ["rgb(255, 255, 255)"]
        assert page.pdf(format="A4").count(b"/Type /Page\n") > 20


CONTRASTS = """() => {
    const parts = colour => colour.match(/[\\d.]+/g).map(Number);
    const behind = element => {
        const [r, g, b, alpha = 1] = parts(getComputedStyle(element).backgroundColor);
        if (alpha == 1) return [r, g, b];
        return behind(element.parentElement).map((under, n) => under + alpha * ([r, g, b][n] - under));
    };
    const linear = value => value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4;
    const light = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
    return [...document.querySelectorAll('main :not(source, img, picture)')].map(element => {
        const both = [light(parts(getComputedStyle(element).color)), light(behind(element))];
        return Math.max(...both) / Math.min(...both);
    });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_stands_out_from_its_ground(report, scheme):
    with opened(report, color_scheme=scheme) as page:
        ground = imread(io.BytesIO(page.screenshot()))[5, 5, :3].mean()
        assert (ground < 0.2) == (scheme == "dark") and min(page.evaluate(CONTRASTS)) >= 4.5


def test_the_keyboard_goes_to_the_glossary_and_back(report):
    focused = "document.activeElement.id"
    is_in_view = "it => it.getBoundingClientRect().top >= 0 && it.getBoundingClientRect().bottom <= innerHeight"
    with opened(report) as page:
        for link in (page.locator("#question-4 a.term:visible").nth(number) for number in (0, 5)):
            link.focus()
            page.keyboard.press("Enter")
            assert page.evaluate(focused) == link.get_attribute("href")[1:]
            (back,) = page.locator(".back:visible").all()
            assert page.locator(f"#{back.get_attribute('aria-describedby')}").evaluate(is_in_view)
            page.keyboard.press("Enter")
            assert page.evaluate(focused) == link.get_attribute("id") and link.evaluate(is_in_view)
        page.locator("summary").first.focus()
        page.keyboard.press("Enter")
        assert each(page, "details", "it.open").count(True) == 1


def test_a_screen_reader_gets_descriptions_and_headings_in_words(report, folder):
    runs = find_runs([folder / "study"])[0]
    with opened(report) as page:
        unfold(page)
        alts = {caption.alt for run in runs for caption in topic_of(run).figures.values()}
        assert set(each(page, "img", "it.alt")) <= alts and min(map(len, alts)) > 30
        assert all(each(page, ".pair dd, .feature p[dir]", "it.hasAttribute('lang')"))
        headings = set(page.locator("th").all_inner_texts())
        assert len(headings) > 150 and not [each for each in headings if re.search(r"_|^[a-z]\d$|^(low|high)$", each)]
        assert not {"noise", "a_evened", "accuracy_words", "True", "nan", "a"} & set(
            page.locator("td").all_inner_texts()
        )
    for run in runs:
        for name in set(run.tables) & topic_of(run).tables.keys():
            assert run.table(name).empty or topic_of(run).tables[name].keys() & set(run.table(name)), (run.path, name)


def test_a_figures_table_has_its_numbers_and_each_model_its_colour(report, folder):
    runs = find_runs([folder / "study"])[0]
    gap = next(run for run in runs if run.model_name == "knowing" and "groups" in run.tables)
    with opened(report) as page:
        unfold(page)
        table = page.locator("table", has_text="Each group's effect on each").first.inner_text()
        assert all(
            f"{row.shift:.3f} ({row.low:.3f} to {row.high:.3f})" in table for row in gap.table("groups").itertuples()
        )
    for run in runs:
        if "null_curves" in run.tables and run.experiment == "patching":  # the figure has one, and the table the other
            drawn = run.table("null_curves").rename(columns={"mean": "transfer"})["transfer"]
            assert run.table("curves")["null"].tolist() == pytest.approx(drawn.tolist(), abs=1e-6)
        for png in run.figures.values() if run.experiment == "compare" else ():
            colours = imread(io.BytesIO(png))[..., :3]
            assert all((np.abs(colours - to_rgb(tint)).max(axis=-1) < 0.01).any() for tint in drawing.PALETTE[:2])


def test_the_printed_commands_give_the_pages_numbers(report, folder, capsys):
    with opened(report) as page:
        commands, whole = (page.text_content(name) for name in ("#commands", "#study-command"))
        study_file, printed = download(page, "whole.toml"), pd.read_csv(io.StringIO(download(page, "main-results.csv")))
        assert page.text_content("#study-file") == study_file
    save_inputs()
    with mock.patch("dialoc.decoupling.probing._doubt", return_value=""):
        for line in commands.splitlines():
            command(*shlex.split(line)[1:])
    theirs, ours = (find_runs([root / "study"])[0] for root in (folder, Path()))
    for first, again in zip(theirs, ours, strict=True):
        pd.testing.assert_frame_equal(first.findings(), again.findings(), atol=1e-4)
    Path("whole.toml").write_text(study_file)
    with mock.patch.object(driver, "_analyse", None):  # the study finds all of it done
        assert "One part of the study failed" in refused(capsys, *shlex.split(whole)[1:])
    with opened("study/report.html") as page:
        pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(download(page, "main-results.csv"))), printed, atol=1e-4)
    shift = next(run for run in ours if run.model_name == "faded" and run.experiment == "gap").findings().iloc[1]
    row = printed[printed["measure"].str.startswith("Shift of a choice after")].iloc[0]
    assert row[["faded", "faded, low", "faded, high"]].tolist() == pytest.approx([shift.value, shift.low, shift.high])


def test_without_quotes_every_number_stays_and_no_word_does(folder):
    shutil.copytree(folder / "study", "study")
    texts, figures = {}, {}
    for name, flags in {"all": [], "private": ["--no-quotes"]}.items():
        command("report", "study", "--out", f"{name}.html", "--latex", name, *flags)
        with opened(f"{name}.html") as page:
            unfold(page)
            page.evaluate("document.querySelectorAll('.samples').forEach(fold => fold.remove())")
            texts[name] = " ".join(page.locator(".answer, td, details li").all_inner_texts())
            figures[name] = set(each(page, "img", "it.alt"))
    source = re.sub(r"base64,[^\"]+", "", Path("private.html").read_text(encoding="utf-8"))
    source += "".join(path.read_text(encoding="utf-8") for path in Path("private").iterdir())
    words = {*language.COMMON, *np.ravel(language.FORMS)}
    english = {"rate", "dose", "sure"}
    assert len(words & set(re.findall("[a-z]+", texts["all"]))) > 20
    assert not (words - english) & set(re.findall("[a-z]+", unquote(source)))
    numbers = {name: Counter(re.findall(r"-?\d+\.\d+|\d+%", text)) for name, text in texts.items()}
    assert len(numbers["all"]) > 500 and numbers["all"].keys() <= numbers["private"].keys()
    withheld = " ".join(figures["all"] - figures["private"])
    assert all(part in withheld for part in ("ten words", "shaded tokens", "A sentence along"))
    assert len(figures["private"]) > 25
