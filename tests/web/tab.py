"""A browser page, with a record of what went wrong in it."""

import re
from contextlib import contextmanager

PATIENCE_MS = 180_000  # only catches hangs
FOREIGN = re.compile(r"^(https?|wss?)://(?!127\.0\.0\.1[:/])")


class Tab:
    def __init__(self, context):
        self.errors = []
        self.foreign_requests = []
        context.route(FOREIGN, self._block)
        context.on("console", self._note)
        context.on("weberror", lambda event: self.errors.append(str(event.error)))
        self.page = context.new_page()

    def forgive_refusal(self, status):
        """Chromium logs each reply of 400 or more. A test that provokes one says so here."""
        refusals = [each for each in self.errors if f"a status of {status}" in each]
        assert refusals, f"no request got a {status}"
        self.errors = [each for each in self.errors if each not in refusals]

    def _block(self, route):
        self.foreign_requests.append(route.request.url)
        route.abort()

    def _note(self, message):
        if message.type == "error":
            self.errors.append(f"{message.text} ({message.location['url']})")


@contextmanager
def watched_tab(browser):
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        watched = Tab(context)
        yield watched
    assert watched.foreign_requests == []
    assert watched.errors == []
