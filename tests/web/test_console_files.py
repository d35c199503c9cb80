"""The console's built files, as the server sends them."""

import json
import re
from pathlib import Path

import pytest

FRONTEND = Path(__file__).parents[2] / "frontend"


def test_the_page_is_never_stale_and_may_load_nothing_from_elsewhere(server):
    headers = server.get("/").headers
    assert headers["Cache-Control"] == "no-cache"
    policy = dict(rule.split(maxsplit=1) for rule in headers["Content-Security-Policy"].split(";"))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'"}


def test_every_file_that_the_page_names_is_served_with_its_type(server):
    paths = re.findall(r'(?:src|href)="\.(/[^"]+)"', server.get("/").text)
    types = {server.get(path).headers["Content-Type"].partition(";")[0] for path in paths}
    assert types == {"text/javascript", "text/css", "image/svg+xml"}


@pytest.mark.parametrize("name", ["gone.js", "..%2Findex.html", "..%2F..%2Fconsole.py", "%00"])
def test_no_other_file_is_served(server, name):
    assert server.get(f"/assets/{name}").status_code == 404


def test_the_lock_file_pins_contents_and_names_no_registry():
    packages = json.loads((FRONTEND / "package-lock.json").read_text())["packages"]
    del packages[""]
    assert all("integrity" in each and "resolved" not in each for each in packages.values())
