import re

from modules import settings_reference
from modules.cli.flags import server_parser
from modules.sampling.stages import BUILT_IN
from tests.support.servers import ROOT


def test_the_settings_reference_is_current():
    page = settings_reference.PAGE.read_text(encoding="utf-8")
    assert page == settings_reference.updated_page()
    assert re.findall(r"^\| \d+ \| `(\w+)`", page, re.MULTILINE) == [kind.name for kind in BUILT_IN]


def test_every_flag_is_documented():
    page = (ROOT / "docs/getting-started.md").read_text(encoding="utf-8")
    assert [
        flag for flag in re.findall(r"\[(--[\w-]+)", server_parser().format_usage()) if f"`{flag}" not in page
    ] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
