"""The only place that writes HTML. Whatever comes from a model or a visitor is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape
from urllib.parse import quote

from markdown_it import MarkdownIt

from xinf.web.playground.site import FILE_ROUTE

_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


class Html(str):
    """Markup from this file, which is not escaped again."""


def _tag(name: str, *children: str, **attributes: str) -> Html:
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{pairs}>" if name == "img" else f"<{name}{pairs}>{inside}</{name}>")


def join(*parts: Html) -> Html:
    """On one line, since Gradio's chat strips the indentation that a message's lines share."""
    return Html("".join(parts).replace("\n", "&#10;").replace("\t", "&#9;"))


def markdown(source: str) -> Html:
    """HTML in it stays text, and an image becomes a link, which loads nothing."""
    links_apart = '<a target="_blank" rel="noopener noreferrer" href='
    rendered = _MARKDOWN.render(source).replace("<a href=", links_apart)
    return _tag("div", Html(rendered), class_="x-markdown")


def text(content: str) -> Html:
    return _tag("div", content, class_="x-text")


def continuation(prompt: str, content: str) -> Html:
    return _tag("div", _tag("span", prompt, class_="x-muted"), content, class_="x-text")


def image(upload: str) -> Html:
    source = FILE_ROUTE + quote(upload)
    return _tag("img", src=source, alt=upload.rpartition("/")[2], class_="x-image")


def facts(*each: str) -> Html:
    return _tag("div", *(_tag("span", fact) for fact in each if fact), class_="x-facts")


def heading(title: str) -> Html:
    return _tag("h2", title, class_="x-heading")


def problem(message: str) -> Html:
    return _tag("div", message, class_="x-problem", role="alert")


def waiting(message: str) -> Html:
    return _tag("div", _tag("span", class_="x-spinner"), message, class_="x-waiting", role="status")


def empty(title: str, advice: str, *, leads_to_launch: bool = False) -> Html:
    link = _tag("a", "Launch a model", href="../#/launch", class_="x-button x-primary")
    extra = [link] if leads_to_launch else []
    return _tag("div", _tag("h2", title), _tag("p", advice), *extra, class_="x-empty")


def score(value: float, share: float) -> Html:
    """A number on a tint whose strength is `share`, from 0 to 1."""
    style = f"--share: {min(max(share, 0), 1):.2f}"
    return _tag("span", f"{value:.3f}", class_="x-score", style=style)


def code(content: str) -> Html:
    return _tag("code", content)


def table(label: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = _tag("thead", _tag("tr", *(_tag("th", name, scope="col") for name in columns)))
    body = _tag("tbody", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))
    return _tag("div", _tag("table", _tag("caption", label), head, body), class_="x-table")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
