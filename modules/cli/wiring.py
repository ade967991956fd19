"""Builds the services from the flags."""

import argparse
from collections.abc import Callable
from functools import partial

from modules.cli.flags import load_options
from modules.engine import worker
from modules.engine.messages import Load
from modules.errors import BadRequest
from modules.extensions.registry import Extensions, find_scripts
from modules.loaders.contract import Loader
from modules.loaders.extras import import_extra
from modules.loaders.options import LoadOptions
from modules.router.link import Link, Listener, ProcessLink
from modules.router.router import Router
from modules.services import ROOT, Services
from modules.template_choices import named_template

Opener = Callable[[LoadOptions], Loader]


def _connector(flags: argparse.Namespace) -> Callable[[Load, Listener], Link]:
    if flags.ray_address is None:
        if flags.replicas > 1:
            raise BadRequest("--replicas", "needs --ray-address")
        return partial(ProcessLink, worker.main)
    import_extra("ray", "serve")
    from modules.cluster.link import Cluster, RayLink, join

    gpus = int(flags.device.startswith("cuda"))
    cluster = Cluster(flags.ray_address, flags.replicas, load_options(flags).thread_count, gpus, flags.hang_timeout)
    join(cluster)
    return partial(RayLink, cluster)


def build_services(flags: argparse.Namespace, open_model: Opener, takes_settings: bool = False) -> Services:
    """Where settings are flags too, an extension's `chat_template` keeps its name."""
    names = [name for entry in flags.extensions for name in entry.split(",") if name]
    extensions = Extensions(find_scripts(names, [ROOT / "extensions", flags.data_dir / "extensions"]))
    is_flag = flags.chat_template and not (takes_settings and "chat_template" in extensions.settings_model.model_fields)
    template = named_template(flags.chat_template) if is_flag else None
    router = Router(_connector(flags), extensions, flags.parallel, flags.hang_timeout)
    return Services(router, flags.data_dir, load_options(flags), open_model, template)
