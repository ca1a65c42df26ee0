import json
import shutil
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright

from dialoc import Contrast, Pair
from dialoc.results.cells import latex
from tests.support import command, need, refused

NAME = "=$x^_%&<b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def test_the_page_is_offline_and_a_users_text_stays_text(tiny):
    chromium = shutil.which("chromium")
    need(chromium, "chromium")
    pairs = [Pair(f"كم تكلفة {n} <img src=x> الإفطار؟", f"بكام <script>alert({n})</script> الفطار؟") for n in range(20)]
    Contrast(NAME, pairs).save(f"{NAME}.jsonl")
    base = ["--model", tiny, "--limit", 20, "--contrast", f"./{NAME}.jsonl"]
    command("patching", *base, "d1", "--out", "runs/a")
    command("sae", *base, "--width", 32, "--k", 4, "--epochs", 1, "--out", "runs/b")
    command("steering", *base, "--layers", 1, "--strengths", 1, "--no-erase", "--max-new-tokens", 2, "--out", "runs/c")
    command("report", "runs", "--out", "page.html", "--title", NAME, "--latex", "tables")
    assert r"=\$x\textasciicircum{}\_\%\&\textless{}b" in Path("tables/1-patching-summary.tex").read_text()

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        page, problems, requests = browser.new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := Path("page.html").resolve().as_uri())
        assert not problems and [url for url in requests if not url.startswith("data:")] == [address]
        assert page.inner_text("h1") == NAME and f"{NAME}: untested, as no null" in page.inner_text("#findings")
        assert (
            page.locator("script").count() == 0
            and page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
        )
        sentence = page.locator(".feature p[dir]").first
        assert "<" in sentence.inner_text() and sentence.evaluate("p => getComputedStyle(p).direction") == "rtl"
        published = page.locator("table", has_text="published model").inner_text()
        assert "layer 21, depth 0.78" in published and NAME not in published
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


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
