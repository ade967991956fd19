"""Uses the page as a person would, by labels and roles."""

import pytest
from playwright.sync_api import expect

from tests.support.servers import Server


class Tab:
    def __init__(self, context, server):
        self.page, self.problems = context.new_page(), []
        self.page.set_default_timeout(30_000)
        self.page.on("pageerror", lambda error: self.problems.append(error))
        self.page.on(
            "request", lambda r: r.url.startswith((server.url, "blob:", "data:")) or self.problems.append(r.url)
        )
        self.page.goto(server.url)
        self.wait_until_ready()

    def wait_until_ready(self):
        expect(self.page.locator("#context")).to_contain_text("tokens")

    def reload(self):
        self.page.reload()
        self.page.locator("#transcript > *").first.wait_for()

    def field(self, label):
        return self.page.get_by_label(label).locator("visible=true").first

    def press(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).last.click()

    def open(self, tab, *sections):
        self._reveal(self.page.get_by_role("tab", name=tab))
        for section in sections:
            self._reveal(self.page.get_by_role("button", name=section).locator("visible=true").first)

    def _reveal(self, opener):
        """Gradio gives new controls their values a frame after it shows them, over anything typed in between."""
        opener.click()
        self.page.evaluate(
            "async () => { for (let frame = 0; frame < 5; frame++) await new Promise(requestAnimationFrame) }"
        )

    def choose(self, label, option):
        self.field(label).click()
        self.page.get_by_role("option", name=option, exact=True).click()
        expect(self.page.get_by_role("option")).to_have_count(0)

    def upload(self, button, *files):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files])

    def download(self, button):
        with self.page.expect_download() as download:
            self.press(button)
        return download.value.path().read_text(encoding="utf-8")

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.box).to_have_value("")

    def say(self, text):
        self.send(text)
        self.wait_for_end()

    def wait_for_end(self):
        expect(self.page.locator(".writing")).to_have_count(0)

    def expect_notice(self, text):
        expect(self.page.get_by_role("alert").filter(has_text=text).first).to_be_visible()

    @property
    def box(self):
        return self.page.get_by_label("Message", exact=True)

    @property
    def bodies(self):
        return self.page.locator(".message .body")

    @property
    def sheet(self):
        return self.page.get_by_label("Notebook text")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    expect.set_options(timeout=30_000)
    flags = ("--ctx-size", 2048, "--speculate", "off", "--extensions", "cliche_finder", "example")
    with Server(tmp_path_factory.mktemp("site"), *flags, page=True) as server:
        yield server


@pytest.fixture
def new_tab(browser, site):
    """Each test starts from the settings of a first visit."""
    site.http.post("/ui/sampler/check", json={"values": {}, "remember": True})
    site.http.post("/ui/chat/setup", json={})
    context, tabs = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def new_tab(server=site):
        tabs.append(Tab(context, server))
        return tabs[-1]

    yield new_tab
    context.close()
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def tab(new_tab):
    return new_tab()
