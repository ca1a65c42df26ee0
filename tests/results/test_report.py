import json
import re
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hypothesis import given, strategies

import dialoc
from dialoc import Contrast, Pair, report
from dialoc.report import quotes
from dialoc.report.citing import _work_for
from dialoc.report.markup import language_tags, marked
from dialoc.results import cells, load_run
from dialoc.results.cells import latex
from dialoc.results.views import topics_beside
from tests.results.browser import blank_page, download, each, opened, unfold
from tests.support import command, refused

NAME = "=$x^_%&<b>"
HEADERS = ("=فصحى $a$", "<i>\u202eمصري")
ROOT = Path(__file__).parents[2]


def test_the_page_is_offline_and_a_users_text_stays_text(tiny):
    pairs = [Pair(f"كم تكلفة {n} <img src=x> الإفطار؟", f"بكام <script>alert({n})</script> الفطار؟") for n in range(20)]
    Contrast(NAME, pairs).named(*HEADERS).save(f"{NAME}.jsonl")
    base = ["--model", tiny, "--limit", 20, "--contrast", f"./{NAME}.jsonl"]
    command("patching", *base, "d1", "--out", "runs/a")
    command("sae", *base, "--width", 32, "--k", 4, "--epochs", 1, "--out", "runs/b")
    command("steering", *base, "--layers", 1, "--strengths", 1, "--no-erase", "--max-new-tokens", 2, "--out", "runs/c")
    command("gap", *base, "spelling", "--cues", 1, "--out", "runs/d")
    command("report", "runs", "--out", "page.html", "--title", NAME, "--latex", "tables")
    assert r"=فصحى \$a\$ vs \textless{}i" in Path("tables/1-patching-summary.tex").read_text()

    with blank_page() as page:
        problems, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := Path("page.html").resolve().as_uri())
        assert not problems and [url for url in requests if not url.startswith("data:")] == [address]
        answers = " ".join(page.locator(".answer").all_inner_texts())
        assert page.inner_text("h1") == NAME and "=فصحى $a$ vs <i>مصري: untested, as no null" in answers
        assert "Bokmål and Nynorsk" in answers and not re.search(r"\bd1\b|side [ab]\b|m_b|\u202e", answers)
        assert [text[0] for text in page.locator("#findings li").all_inner_texts()] == list("12345")
        assert page.locator("script, dd img, main i").count() == 0
        captions = each(page, "img", "it.naturalWidth && it.closest('figure').querySelector('figcaption').textContent")
        assert len(captions) == 8 and all(len(caption) > 80 for caption in captions)
        targets = page.evaluate("[...document.querySelectorAll('a[href^=\"#\"]')].map(a => a.hash.slice(1))")
        assert "back-1" in targets and all(page.locator(f"[id='{own}']").count() == 1 for own in set(targets))
        example = page.locator("#question-1 dd", has_text="alert").first
        assert "script" in "".join(example.locator("mark").all_inner_texts())
        assert example.evaluate("dd => getComputedStyle(dd).direction") == "rtl"
        assert not page.locator("table").first.is_visible()
        assert {"nb", "nn", "en-US", "en-GB", ""} == set(each(page, ".pair dd", "it.getAttribute('lang')"))
        assert "\n'=فصحى $a$ vs" in download(page, "main-results.csv")
        unfold(page)
        sentence = page.locator(".feature p[dir]").first
        assert "<" in sentence.inner_text() and sentence.evaluate("p => getComputedStyle(p).direction") == "rtl"
        published = page.locator("table", has_text="published model").inner_text()
        assert "layer 21, depth 0.78" in published and "فصحى" not in published and NAME not in published
        for width in (1280, 375, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width

    command("report", "runs", "--out", "page.html", "--no-quotes")
    assert not re.search("الفطار|الإفطار|alert|harbour", re.sub('base64,[^"]+', "", Path("page.html").read_text()))


def test_a_paper_gets_its_sources_and_the_terminal_each_finding_once(tiny, capsys):
    pairs = dialoc.load_contrast("spelling")
    Contrast("news", pairs[:30], {"sources": [{"file": "a.txt", "corpus": "ntrex"}]}).save("news.jsonl")
    command("study", "--model", tiny, "--contrast", "news.jsonl", "--limit", 14, "--out", "study")
    run = load_run(next(Path("study/tiny").glob("gap-*")))
    with opened("study/report.html") as page:
        methods, works = page.inner_text("#methods"), page.inner_text("#works")
        wanted = [
            "the first 14 of 30 pairs",
            "NTREX-128 (Federmann et al., 2022)",
            "permutation test",
            "Grønbeck, 2026",
        ]
        assert all(part in methods for part in [*wanted, f"revision {run.record['model']['revision'][:12]}"])
        assert "Elizabeth Nielsen, Christo Kirov and Brian Roark (2023)" in works and "Elshabrawy" not in works
        bibtex = download(page, "references.bib")
        assert bibtex.count("\n@") == 3 and bibtex.count("{") == bibtex.count("}")
        assert download(page, "study.toml") == Path("study/study.toml").read_text(encoding="utf-8")
    capsys.readouterr()
    command(*run.record["command"].split()[1:], "--out", run.path)
    printed = capsys.readouterr().out
    assert len(re.findall(r"^\[(found|not found|untested)\]", printed, re.MULTILINE)) == 2
    assert printed.count("times the tokens") == printed.count("of choices with no cue") == 1


def test_results_share_a_row_only_if_nothing_but_the_model_differs(tiny, other_tiny):
    for out, (model, limit) in {"a": (tiny, 12), "b": (other_tiny, 12), "c": (other_tiny, 14)}.items():
        command(
            "gap", "--model", model, "--contrast", "spelling", "--limit", limit, "--cues", 1, "--out", f"runs/{out}"
        )
    command("report", "runs", "--latex", "tables")
    bits = pd.read_csv("tables/main-results.csv").query("measure.str.startswith('Bits')")
    values = [load_run(f"runs/{out}").table("ratios")["bits_ratio"][0] for out in "abc"]
    assert bits[["tiny", "other"]].stack().dropna().tolist() == pytest.approx(values) and len(bits) == 2
    assert f"{values[2]:.3f} (" in Path("tables/main-results.tex").read_text(encoding="utf-8")


def test_a_model_is_cited_by_its_paper_or_its_page():
    def cited(name, digits=40):
        work = _work_for({"id": name, "name": "m", "revision": "a" * digits})
        return work and f"{work.authors}: {work.title}"

    assert cited("openai-community/gpt2").startswith("Alec Radford, Jeff Wu")
    assert cited("some_lab/m-1") == "some_lab: some_lab/m-1" and cited("models/mine", 64) is None


def test_the_citation_file_agrees_with_the_report():
    stated = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    known = tomllib.loads(Path(report.__file__).with_name("citations.toml").read_text(encoding="utf-8"))
    papers = [(work["title"], work["year"], work["author"]) for work in known.values() if "paper" in work]
    names = [
        [f"{name['family-names']}, {name['given-names']}" for name in work["authors"]] for work in stated["references"]
    ]
    assert papers == [
        (work["title"], work["year"], authors) for work, authors in zip(stated["references"], names, strict=True)
    ]
    assert stated["version"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize(
    ("names", "tags"),
    [
        (["nob", "Nynorsk"], ("nb", "nn")),
        (["MSA", "CAI"], ("ar", "ar")),
        (["german", "swiss_german"], ("de", "gsw")),
        (["zho-CN", "zho-TW"], ("zh-CN", "zh-TW")),
        (["us", "uk"], ("", "")),
        (["English", 'x" onload="'], ("en", "")),
    ],
)
def test_an_example_has_its_language_if_that_is_known(names, tags):
    assert language_tags(names) == tags


@given(strategies.text("ab'\"\\“”(). \n"), strategies.text("ab'\"\\“”(). \n"))
def test_no_quotation_outlasts_the_hiding(before, after):
    text = f"{before}secret{after}"
    for sentence in (f"Always answering {text!r} gives 0.5 of the model's.", f"At 3 (“{text}”) transfers most: 0.5."):
        hidden = quotes.sentence_without(sentence)
        assert "secret" not in hidden and "0.5" in hidden
    table = pd.DataFrame({"words": ["555"], "new column": [text], "share": ["0.5 (0.4 to 0.6)"], "model": ["m"]})
    assert quotes.table_without(table).iloc[0].tolist() == ["[text 1]", "[text 1]", "0.5 (0.4 to 0.6)", "m"]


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
    drawn = set(re.findall(r'drawing\.(?:facets|panels|figure)\(\s*(?:run|out), "(\w+)"', sources))
    captioned = {name for topic in topics for name in topic.figures}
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


def test_the_methods_paragraph_names_no_test_that_was_not_made(tiny):
    base = ["patching", "--model", tiny, "--contrast", "d1"]
    command(*base, "--limit", 12, "--no-null", "--reverse", "--out", "runs/a")
    command(*base, "--at", "positions", "--out", "runs/b")
    command("report", "runs", ROOT / "tests/released/v1/finished/heads", "--latex", "tables")
    methods = re.search('id="methods">(.*)</p>', Path("report.html").read_text(encoding="utf-8"))[1]
    assert (
        methods.count("No test could be made") == 2 and "with no control" in methods and "one of 200 pairs" in methods
    )
    assert "older version of the method made runs of heads" in methods and "by the permutation test" not in methods
    assert "from the first variety into the second" in Path("tables/main-results.csv").read_text(encoding="utf-8")
