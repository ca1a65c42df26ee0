import json
import re
import shutil
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright

from dialoc import Contrast, Pair
from dialoc.report.markup import marked
from dialoc.results import cells
from dialoc.results.cells import latex
from dialoc.results.views import topics_beside
from tests.support import command, need, refused

NAME = "=$x^_%&<b>"
HEADERS = ("=فصحى $a$", "<i>\u202eمصري")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def test_the_page_is_offline_and_a_users_text_stays_text(tiny):
    chromium = shutil.which("chromium")
    need(chromium, "chromium")
    pairs = [Pair(f"كم تكلفة {n} <img src=x> الإفطار؟", f"بكام <script>alert({n})</script> الفطار؟") for n in range(20)]
    Contrast(NAME, pairs).named(*HEADERS).save(f"{NAME}.jsonl")
    base = ["--model", tiny, "--limit", 20, "--contrast", f"./{NAME}.jsonl"]
    command("patching", *base, "d1", "--out", "runs/a")
    command("sae", *base, "--width", 32, "--k", 4, "--epochs", 1, "--out", "runs/b")
    command("steering", *base, "--layers", 1, "--strengths", 1, "--no-erase", "--max-new-tokens", 2, "--out", "runs/c")
    command("gap", *base, "spelling", "--cues", 1, "--out", "runs/d")
    command("report", "runs", "--out", "page.html", "--title", NAME, "--latex", "tables")
    assert r"=فصحى \$a\$ vs \textless{}i" in Path("tables/1-patching-summary.tex").read_text()

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        page, problems, requests = browser.new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := Path("page.html").resolve().as_uri())
        assert not problems and [url for url in requests if not url.startswith("data:")] == [address]
        summary = page.inner_text("#findings")
        assert page.inner_text("h1") == NAME and "=فصحى $a$ vs <i>مصري: untested, as no null" in summary
        assert "Bokmål and Nynorsk" in summary and not re.search(r"\bd1\b|side [ab]\b|m_b|\u202e", summary)
        assert [text[0] for text in page.locator("#findings h3").all_inner_texts()] == list("12345")
        assert page.locator("script, dd img, #findings i").count() == 0
        figures = (
            "[...document.images].map(i => i.naturalWidth && i.parentNode.querySelector('figcaption').textContent)"
        )
        captions = page.evaluate(figures)
        assert len(captions) == 7 and all(len(caption) > 80 for caption in captions)
        targets = page.evaluate("[...document.querySelectorAll('a[href^=\"#\"]')].map(a => a.hash.slice(1))")
        assert "term-cue" in targets and all(page.locator(f"[id='{own}']").count() == 1 for own in set(targets))
        example = page.locator("#question-1 dd", has_text="alert").first
        assert "script" in "".join(example.locator("mark").all_inner_texts())
        assert example.evaluate("dd => getComputedStyle(dd).direction") == "rtl"
        assert not page.locator("table").first.is_visible()
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        sentence = page.locator(".feature p[dir]").first
        assert "<" in sentence.inner_text() and sentence.evaluate("p => getComputedStyle(p).direction") == "rtl"
        published = page.locator("table", has_text="published model").inner_text()
        assert "layer 21, depth 0.78" in published and "فصحى" not in published and NAME not in published
        for width in (1280, 375, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_only_the_differences_are_marked():
    assert marked("The <b> color, grey.", "The <b> colour, grey") == (
        "The &lt;b&gt; <mark>color</mark>, grey<mark>.</mark>",
        "The &lt;b&gt; <mark>colour</mark>, grey",
    )
    assert marked("我们在美国", "我們在美国") == ("<mark>我们</mark>在美国", "<mark>我們</mark>在美国")


def test_every_figure_that_dialoc_draws_has_a_caption():
    sources = "".join(path.read_text() for path in Path(cells.__file__).parents[1].rglob("*.py"))
    packages = Path(cells.__file__).parents[1].glob("*/topics.toml")
    topics = [topic for path in packages for topic in topics_beside(path).values()]
    drawn = set(re.findall(r'drawing\.(?:panels|figure)\(\s*(?:run|out), "(\w+)"', sources))
    captioned = {name for topic in topics for name in (*topic.figures, *topic.more_figures)}
    assert len(drawn) > 12 and drawn <= captioned
    assert all("comparison" in topic.figures for topic in topics)


def test_latex_specials_are_escaped():
    lines = latex(pd.DataFrame({"a_b": ["[1] \\input{x} #~"], "n": [0.12345]})).splitlines()
    assert lines[0] == r"\begin{tabular}{lr}" and lines[2] == r"a\_b & n \\"
    assert lines[4] == r"{[}1] \textbackslash{}input\{x\} \#\textasciitilde{} & 0.123 \\"


def test_a_newer_run_and_a_foreign_file_are_refused(tiny, capsys):
    command("patching", "--model", tiny, "--limit", 2, "--contrast", "d1", "--out", "run")
    Path("mine.html").write_text("mine")
    assert "not a dialoc report" in refused(capsys, "report", "run", "--out", "mine.html")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"format_version": 3}))
    assert "format 3, newer than this dialoc reads" in refused(capsys, "report", "run")
