"""The chat templates that can be chosen by name."""

from pathlib import Path

_FOLDER = Path(__file__).parent / "templates"


def built_in_templates() -> dict[str, str]:
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.jinja"))}
