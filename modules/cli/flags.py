"""The flags that the commands share, and the server's own."""

import argparse
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import platformdirs

from modules.loaders.contract import LoadOptions
from modules.loaders.opening import LOADERS
from modules.settings import Speculation


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?\d{1,12}", text.strip()) or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"should be a whole number from {lowest} to {highest}, not {text!r}")
        return int(text)

    return parse


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"should be auto, cpu, cuda or cuda:N, not {text!r}")
    return text.lower()


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def parser_for(command: str, description: str, add_help: bool = True) -> argparse.ArgumentParser:
    # With abbreviations, a flag added later could break a command that works today.
    parser = argparse.ArgumentParser(
        f"tiller {command}".strip(), description=description, allow_abbrev=False, add_help=add_help
    )
    add = parser.add_argument_group("model").add_argument
    add("--model", help="a Hugging Face name, a folder or a GGUF file (default: SmolLM2, sized for this machine)")
    add("--model-dir", type=_path, help="a folder of local models (default: models in the data folder)")
    add("--loader", choices=LOADERS, type=str.lower, default="auto", help="default: chosen from the model's files")
    add(
        "--quantize",
        choices=("auto", "none", "int8", "nf4"),
        type=str.lower,
        default="auto",
        help="default: int8 on a CPU where it works",
    )
    add("--device", type=_device, default="auto", help="auto, cpu, cuda (all GPUs) or cuda:N")
    add("--threads", type=whole_number(1, 1024), help="default: the physical cores")
    add("--ctx-size", type=whole_number(16, 2**24), help="tokens per request (default: the model's, at most 8192)")
    add("--parallel", type=whole_number(1, 128), default=8, help="replies made at once (default: 8)")
    add("--cache-size", dest="cache_megabytes", metavar="MB", type=whole_number(0, 2**24), help="memory for the cache")
    add("--gpu-layers", type=whole_number(-1, 10_000), default=-1, help="GGUF layers on the GPU (default: all)")
    add(
        "--hang-timeout",
        metavar="SECONDS",
        type=whole_number(1, 10**6),
        default=300,
        help="restart a worker whose step takes longer (default: 300)",
    )
    add("--lora", help="a PEFT adapter: a Hugging Face name or a folder")
    add(
        "--speculate",
        choices=get_args(Speculation),
        type=str.lower,
        default="auto",
        help="how tokens are guessed ahead",
    )
    add("--draft-model", help="a small model with the same vocabulary, to guess with")
    add("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    add = parser.add_argument_group("cluster").add_argument
    add("--ray-address", help="run the workers on this Ray cluster: HOST:PORT, or auto")
    add("--replicas", type=whole_number(1, 1024), default=1, help="how many workers to run there (default: 1)")
    add = parser.add_argument_group("data").add_argument
    add(
        "--data-dir",
        type=_path,
        default=platformdirs.user_data_path("tiller", appauthor=False),
        help="default: %(default)s",
    )
    add("--extensions", nargs="+", default=[], metavar="NAME", help="extensions to turn on")
    return parser


def server_parser() -> argparse.ArgumentParser:
    parser = parser_for("", "Serves the page and the API. Other commands: generate, graph.")
    add = parser.add_argument_group("server").add_argument
    add("--listen-port", type=whole_number(0, 65535), default=7860, help="default: 7860")
    add("--no-browser", action="store_true", help="do not open the page")
    add("--nowebui", action="store_true", help="serve the API alone")
    add("--listen", action="store_true", help="serve other machines too; then a key is needed")
    add(
        "--stall-timeout",
        metavar="SECONDS",
        type=whole_number(1, 10**6),
        default=60,
        help="drop a client that stops reading (default: 60)",
    )
    add("--api", action="store_true", help="also serve on port 5000, as text-generation-webui does")
    add("--api-port", type=whole_number(0, 65535), help="also serve on this port")
    add("--api-key", help="the key for the API and the page")
    add("--admin-key", help="a separate key for the routes that list, load and unload models")
    add(
        "--cors-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a web page that may use the API; repeatable",
    )
    return parser


def load_options(flags: argparse.Namespace) -> LoadOptions:
    values = {field.name: getattr(flags, field.name) for field in dataclasses.fields(LoadOptions)}
    values["model_dir"] = str(flags.model_dir or flags.data_dir / "models")
    return LoadOptions(**values)
