"""Lay pictures out in Chromium, and find what does not fit."""

import contextlib
import html
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CELL_WIDTH = 813
"""What JupyterLab leaves for an output in a window of 1280 px, with the file browser open."""
PHONE_WIDTH = 390

# The rules of JupyterLab that bear on the width of an output.
_NOTEBOOK_STYLE = f"""
.box {{width: {CELL_WIDTH}px; overflow: auto; font: 14px sans-serif}}
.box table {{table-layout: fixed; border-collapse: collapse; font-size: 13px}}
.box td, .box th {{padding: 0.5em; white-space: normal; max-width: none}}
.box svg {{max-width: 100%; height: auto}}
"""
_MISFITS = Path(__file__).with_name("misfits.js").read_text()


@contextlib.contextmanager
def _tab(**device):
    """Playwright runs an event loop, which must not outlive the test: other tests start theirs."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        give_up = pytest.fail if os.environ.get("RESHARD_REQUIRE_BROWSER") else pytest.skip
        give_up("The widths of pictures are not checked, because there is no chromium on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser.new_page(offline=True, **device)
        browser.close()


def misfits_in_cells(outputs, folder):
    """Return what does not fit of some HTML outputs, given by name, in a notebook at 1280 px."""
    boxes = (f'<div class="box" title="{html.escape(n)}">{o}</div>' for n, o in outputs.items())
    page = folder / "outputs.html"
    head = f'<!doctype html><meta charset="utf-8"><style>{_NOTEBOOK_STYLE}</style>'
    page.write_text(head + "".join(boxes), "utf-8")
    with _tab(viewport={"width": 1280, "height": 800}) as tab:
        tab.goto(page.as_uri())
        assert tab.locator(".box").count() == len(outputs) > 0
        return tab.evaluate(_MISFITS)


def misfits_on_a_phone(pages):
    """Return what does not fit of some HTML files on a screen of 390 px."""
    found = []
    with _tab(viewport={"width": PHONE_WIDTH, "height": 844}, is_mobile=True) as tab:
        for page in pages:
            tab.goto(page.as_uri())
            tab.evaluate(
                "title => Object.assign(document.body, {title, className: 'box'})", page.name
            )
            if (width := tab.evaluate("document.documentElement.scrollWidth")) > PHONE_WIDTH:
                found.append(f"{page.name}: the page is {width} px wide")
            found += tab.evaluate(_MISFITS)
    return found
