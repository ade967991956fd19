"""Copies of the project, for tests that set it up or build it."""

import shutil

from modules.setup.bundle import BUNDLE
from tests.support.servers import ROOT


def bare_clone(folder):
    """Copies what running and building Tiller need. As in a new clone, the page's bundle is not there."""
    for name in ("api", "benchmarks", "extensions", "modules", "presets"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    (folder / BUNDLE.relative_to(ROOT)).unlink(missing_ok=True)
    return folder
