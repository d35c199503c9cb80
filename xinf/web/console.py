"""The console's files, which `make frontend` builds from `frontend/`."""

from pathlib import Path

from starlette.responses import FileResponse

from xinf.errors import NotFoundError

BUILD = Path(__file__).with_name("static")

# Not left to `mimetypes`, whose answers depend on the host's own tables.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def page() -> FileResponse:
    """Never reused without asking, since it names the assets of this release."""
    return _serve(BUILD / "index.html", "no-cache")


def asset(name: str) -> FileResponse:
    """`name` is only compared, and never joined to a path. It holds a hash of the content."""
    for path in (BUILD / "assets").iterdir():
        if path.name == name:
            return _serve(path, "public, max-age=31536000, immutable")
    raise NotFoundError(f"The console has no file named {name!r:.200}. Reload the page.")


def _serve(path: Path, caching: str) -> FileResponse:
    headers = _HEADERS | {"Cache-Control": caching}
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=headers)
