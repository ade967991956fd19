"""`tiller graph`: a prompt's decoding dependency graph, as SVG."""

import asyncio

from modules.cli import prompting
from modules.cli.flags import parser_for, whole_number
from modules.cli.wiring import Builder
from modules.drawing import dependency_graph
from modules.router.dependencies import MOST_TOKENS, find_dependencies


def graph(arguments: list[str], build: Builder) -> int:
    parser = parser_for("graph", "Draws which tokens the model had right before their predecessors were final.")
    prompting.add_prompt_flags(parser)
    parser.add_argument("--max-tokens", type=whole_number(1, MOST_TOKENS), default=24, help="default: 24")
    flags = parser.parse_args(arguments)
    services, prompt = build(flags), prompting.read_prompt(flags)
    prompting.check_writable(flags.output)

    async def draw() -> str:
        async with prompting.loaded(services) as model:
            found = await find_dependencies(services.router, model, prompt, flags.max_tokens, "command")
            return dependency_graph(found)

    picture = asyncio.run(draw())
    with prompting.open_output(flags.output) as output:
        output.write(picture + "\n")
    return 0
