"""The decoding dependency graph: which tokens the model had right before their predecessors were final."""

from dataclasses import dataclass

from modules.errors import BadRequest
from modules.router.loaded_model import LoadedModel
from modules.router.prompts import Input
from modules.router.request import Request
from modules.router.router import Router
from modules.sampling.records import Reporting
from modules.text.decoding import Cursor, Decoder

MOST_TOKENS = 64


@dataclass(frozen=True)
class Cell:
    label: str
    logprob: float
    is_right: bool
    is_early: bool  # The prediction was right although an earlier token was still wrong.


@dataclass(frozen=True)
class Dependencies:
    labels: list[str]
    grid: list[dict[int, Cell]]  # for each pass, by position
    # For each token, this is the last position that was correct when the token settled; -1 is the prompt.
    depends_on: list[int]


async def find_dependencies(
    router: Router, model: LoadedModel, given: Input, max_tokens: int, origin: str
) -> Dependencies:
    """Runs greedy Jacobi decoding and keeps what every pass predicted."""
    if not 1 <= max_tokens <= MOST_TOKENS:
        raise BadRequest("max_tokens", f"should be from 1 to {MOST_TOKENS}")
    settings = model.extensions.settings_model(do_sample=False, speculate="jacobi", max_tokens=max_tokens)
    request = Request(model, [given], settings=settings, reporting=Reporting(passes=True), origin=origin)
    with await router.start(request) as generation:
        [piece] = await generation.whole()
    decoder = Decoder(model.vocabulary, skip_special=False)
    final = [token.id for token in piece.tokens]
    grid, depends_on = [], dict[int, int]()
    for one_pass in generation.replies[0].latest.passes:
        right_inputs = one_pass.start + one_pass.accepted
        row = {}
        for position, (token, logprob) in enumerate(
            one_pass.predictions[: max(len(final) - one_pass.start, 0)], one_pass.start
        ):
            is_right = token == final[position]
            row[position] = Cell(
                decoder.label(Cursor(), token), logprob, is_right, is_right and position > right_inputs
            )
            if is_right:
                depends_on.setdefault(position, min(position, right_inputs) - 1)
            else:
                depends_on.pop(position, None)
        if row:
            grid.append(row)
    labels = [decoder.label(token.cursor, token.id) for token in piece.tokens]
    return Dependencies(labels, grid, [depends_on.get(position, position - 1) for position in range(len(final))])
