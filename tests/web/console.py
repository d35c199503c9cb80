"""What a person does on every page of the console."""

from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def visit(page, name):
    link(page.get_by_role("navigation"), name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def sign_in(page, secret):
    page.get_by_label("API key").fill(secret)
    page.keyboard.press("Enter")


def open_form(page, name):
    """Returns the panel that says what a launch would do, and then how it goes."""
    visit(page, "Launch")
    page.get_by_role("searchbox").fill(name)
    page.keyboard.press("Enter")
    return page.get_by_role("complementary", name="Outcome")


def confirm(page, verb):
    button(page.get_by_role("dialog"), verb).click()


def expect_as_text(scope, text):
    expect(scope).to_contain_text(text)
    assert scope.locator("img").count() == 0


def expect_to_fit_a_phone(page):
    size = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.set_viewport_size(size)
