"""Builds the services from the flags."""

import argparse
from collections.abc import Callable
from functools import partial

from modules.cli.flags import load_options
from modules.engine import worker
from modules.extensions.registry import Extensions, find_scripts
from modules.loaders.contract import Loader, LoadOptions
from modules.router.link import ProcessLink
from modules.router.router import Router
from modules.services import ROOT, Services

Opener = Callable[[LoadOptions], Loader]


def build_services(flags: argparse.Namespace, open_model: Opener) -> Services:
    names = [name for entry in flags.extensions for name in entry.split(",") if name]
    extensions = Extensions(find_scripts(names, [ROOT / "extensions", flags.data_dir / "extensions"]))
    router = Router(partial(ProcessLink, worker.main), extensions, flags.parallel, flags.hang_timeout)
    return Services(router, flags.data_dir, load_options(flags), open_model)
