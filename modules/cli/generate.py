"""`tiller generate` continues one prompt and streams the text out."""

import argparse
import asyncio
import csv
import errno
import itertools
import logging
import sys
from collections.abc import Sequence
from typing import TextIO

from modules.chat.folding import Folding
from modules.cli import prompting
from modules.cli.flags import add_data_flags, parser_for
from modules.cli.generate_flags import generate_parser
from modules.cli.wiring import Builder, extensions_for
from modules.drawing import time_plot
from modules.errors import StorageError
from modules.router.prompts import Input
from modules.router.reply import Token
from modules.router.request import Request
from modules.services import Services
from modules.settings import Settings

logger = logging.getLogger(__name__)


def _services(arguments: list[str], build: Builder) -> Services:
    """Builds the services before the full parse, because the extensions' settings become flags."""
    parser = argparse.ArgumentParser("tiller generate", add_help=False, allow_abbrev=False)
    add_data_flags(parser)
    extensions = extensions_for(parser.parse_known_args(arguments)[0])
    flags = parser_for("generate", "", add_help=False).parse_known_args(arguments)[0]
    return build(flags, extensions=extensions)


def generate(arguments: list[str], build: Builder) -> int:
    services = _services(arguments, build)
    flags = generate_parser(services.extensions.settings_model).parse_args(arguments)
    fields = {
        name.removeprefix("setting_"): value for name, value in vars(flags).items() if name.startswith("setting_")
    }
    parsed = services.read_settings(fields, flags.preset)
    for warning in (*parsed.warnings, *(f"{each.setting} has no effect: {each.why}" for each in parsed.ignored)):
        logger.warning("%s", warning)
    prompt = prompting.read_prompt(flags)
    prompting.check_writable(flags.output)
    prompting.check_writable(flags.timings)
    try:
        asyncio.run(_run(services, prompt, parsed.settings, flags))
    except OSError as error:
        # A reader that closes the pipe has all that it wanted. Windows reports that as an invalid argument.
        is_closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and flags.output is None
        if not (isinstance(error, BrokenPipeError) or is_closed_on_windows):
            raise StorageError(f"The output could not be written: {error.strerror}.") from None
    return 0


async def _run(services: Services, prompt: Input, settings: Settings, flags: argparse.Namespace) -> None:
    tokens: list[Token] = []
    async with prompting.loaded(services) as model:
        request = Request(model, [prompt], settings=settings, origin="command")
        with await services.router.start(request) as generation, prompting.open_output(flags.output) as output:
            folding = Folding(generation.prepared[0].prompt.reply_format)
            for warning in generation.prepared[0].warnings:
                logger.warning("%s", warning)

            async def write_all() -> None:
                async for piece in generation.pieces():
                    tokens.extend(piece.tokens)
                    output.write(folding.feed(piece.text, piece.ending is not None))
                    output.flush()
                    if piece.ending and output.isatty():
                        print(file=sys.stderr)

            writing = asyncio.create_task(write_all())
            try:
                await asyncio.shield(writing)
            except asyncio.CancelledError:  # On Ctrl-C, the text that is still buffered is written too.
                generation.cancel()
                await writing
                raise
            finally:
                if flags.timings:
                    with prompting.open_output(flags.timings) as file:
                        _write_timings(file, flags.timings.suffix.lower() == ".svg", tokens, generation.started)


def _write_timings(file: TextIO, as_plot: bool, tokens: Sequence[Token], started: float) -> None:
    gaps = [
        1000 * (later - earlier) for earlier, later in itertools.pairwise([started, *(token.time for token in tokens)])
    ]
    if as_plot:
        file.write(time_plot(gaps))
        return
    rows = [
        (n, token.id, f"{token.time - started:.6f}", f"{gap:.3f}")
        for n, (token, gap) in enumerate(zip(tokens, gaps, strict=True))
    ]
    csv.writer(file).writerows([("position", "token", "seconds", "milliseconds_since_previous"), *rows])
