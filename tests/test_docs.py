import re

from modules import reference
from modules.cli.flags import server_parser
from modules.sampling.stages import BUILT_IN
from tests.support.servers import ROOT


def test_the_generated_tables_are_current():
    for path, text in reference.updated_pages().items():
        assert path.read_text(encoding="utf-8") == text
    page = (ROOT / "docs/samplers.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| \d+ \| `(\w+)`", page, re.MULTILINE) == [kind.name for kind in BUILT_IN]


def test_every_flag_is_documented():
    page = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("getting-started.md", "loaders.md"))
    assert [
        flag for flag in re.findall(r"\[(--[\w-]+)", server_parser().format_usage()) if f"`{flag}" not in page
    ] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_example_extension_passes_its_own_test():
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extensions.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(code) == 2
    exec("".join(code), {"__name__": __name__})
