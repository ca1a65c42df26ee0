import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from playwright.sync_api import sync_playwright

from tests.support import need

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def blank_page(**options):
    chromium = shutil.which("chromium")
    need(chromium, "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser.new_page(**options)


@contextmanager
def opened(path, width=1280, **options):
    with blank_page(viewport={"width": width, "height": 800}, **options) as page:
        page.goto(Path(path).resolve().as_uri())
        yield page


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")


def each(page, selector, expression):
    """`expression` is JavaScript about the element `it`."""
    return page.locator(selector).evaluate_all(f"all => all.map(it => {expression})")


def download(page, name):
    return unquote(page.get_attribute(f'a[download="{name}"]', "href").partition(",")[2])
