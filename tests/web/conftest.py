"""A real headless Chromium. Without one these tests fail: they are never skipped."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.tab import PATIENCE_MS, watched_tab

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    """Lasts one file, since Playwright keeps an event loop running in this thread."""
    names = os.environ.get("XINF_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium, or name its program in XINF_TEST_BROWSER."
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def tab(browser):
    """A page that fails its test if it logs an error or asks another site for anything."""
    with watched_tab(browser) as watched:
        yield watched
