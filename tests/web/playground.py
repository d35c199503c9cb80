"""The playground as a visitor uses it."""

from playwright.sync_api import expect

from tests.pictures import saved

MARKUP = "<img src=x onerror=alert(1)>"


class Playground:
    def __init__(self, page, server, model):
        self.page = page
        page.goto(f"{server.url}/playground/?model={model}")
        self.panel = page.get_by_role("tabpanel")  # the one that is shown
        self.box = self.panel.get_by_placeholder("Write a message")
        self.replies = self.panel.locator(".x-markdown")
        self.facts = self.panel.locator(".x-facts")
        self.problems = self.panel.get_by_role("alert")

    def button(self, name):
        return self.panel.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.panel.get_by_label(label).first

    def pick(self, label, model):
        self.panel.get_by_role("combobox", name=label).click()
        self.page.get_by_role("option", name=model).click()

    def choose(self, option):
        self.panel.get_by_role("button", name="More settings").click()
        self.panel.get_by_role("radio", name=option, exact=True).check()

    def add(self, name, media_type, content):
        file = {"name": name, "mimeType": media_type, "buffer": content}
        self.panel.locator("input[type=file]").set_input_files(file)

    def add_image(self, picture):
        self.add("a #1 disc.png", "image/png", saved(picture))
        expect(self.panel.locator(".x-message img")).to_be_visible()

    def say(self, message):
        self.field("Temperature").fill("0")
        self.box.fill(message)
        expect(self.button("Send")).to_be_visible()
        self.box.press("Enter")

    def rows(self, caption):
        table = self.panel.get_by_role("table", name=caption)
        expect(table).to_be_visible()
        return [row.locator("td").all_inner_texts() for row in table.locator("tbody tr").all()]
