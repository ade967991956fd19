"""Hatchling runs this file when it builds a wheel, so that the wheel has the page's bundle."""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)  # Tiller is not installed in the environment that builds it.
        from modules.setup.bundle import update_bundle

        update_bundle()
