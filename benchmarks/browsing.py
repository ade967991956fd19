"""Starts the Chromium that is installed, for the benchmarks and the tests."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

# This expression gives the notebook's CodeMirror view, inside an async function.
EDITOR = (
    '(await import(new URL("ui/static/vendor/codemirror.js", document.baseURI)))'
    '.EditorView.findFromDOM(document.querySelector("#sheet .cm-editor"))'
)
# Waiting happens inside the page and without polling, which would itself take time from what is measured.
_UNTIL = """async (selector) => {
  while (!document.querySelector(selector)) await new Promise((resolve) => {
    const watcher = new MutationObserver(() => (watcher.disconnect(), resolve()));
    watcher.observe(document.body, { subtree: true, childList: true, attributeFilter: ["class"] });
  });
}"""


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", "chrome"))), None)


@contextmanager
def open_browser(path: str) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


def open_page(browser: Browser, port: int, **remembered: object) -> Page:
    page, stored = browser.new_page(), {f"tiller / {name}": json.dumps(value) for name, value in remembered.items()}
    page.set_default_timeout(120_000)
    page.add_init_script(f"Object.assign(sessionStorage, {json.dumps(stored)})")
    page.goto(f"http://127.0.0.1:{port}")
    page.locator(".title:visible:not(:empty)").wait_for()
    return page


def wait_for(page: Page, selector: str) -> None:
    page.evaluate(_UNTIL, selector)
