"""Opens a model in three steps: find its files, plan how it will run, and build its loader."""

import logging

from modules.loaders.building.build import build
from modules.loaders.contract import Loader
from modules.loaders.options import LoadOptions
from modules.loaders.planning.default_model import with_default_model
from modules.loaders.planning.files import find_files
from modules.loaders.planning.planner import make_plan
from modules.loaders.planning.worker_probe import WorkerProbe

logger = logging.getLogger(__name__)


def open_model(options: LoadOptions) -> Loader:
    """Opens the model that the options name, or the default model. Only the worker calls this."""
    options = options if options.model else with_default_model(options)
    files = find_files(options)
    plan = make_plan(files, options, WorkerProbe())
    logger.log(logging.WARNING if plan.is_fallback else logging.INFO, "%s: %s", files.name, plan.summary)
    return build(plan)
