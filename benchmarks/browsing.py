"""Starts the browsers that are installed, for the benchmarks and the tests."""

import shutil

from playwright.sync_api import Browser, Playwright


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", "chrome"))), None)


def find_firefox() -> str | None:
    return shutil.which("firefox") or shutil.which("firefox-esr")


def open_chromium(playwright: Playwright, path: str) -> Browser:
    return playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def open_firefox(playwright: Playwright, path: str) -> Browser:
    """That channel speaks WebDriver BiDi, so it needs no build of Playwright's own."""
    return playwright.firefox.launch(executable_path=path, channel="moz-firefox")
