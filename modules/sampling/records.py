"""What the sampler can tell about a token, when it is asked to."""

from dataclasses import dataclass

Scored = tuple[int, float]  # a token and its log-probability


@dataclass(frozen=True)
class Reporting:
    logprobs: int | None = None  # how many alternatives
    trace: bool = False
    passes: bool = False  # what each pass of Jacobi decoding predicted


@dataclass(frozen=True)
class Repeat:
    """The earlier passage for which DRY penalised a candidate."""

    token: int
    length: int
    position: int  # where the candidate stood after that passage, counting the prompt
    passage: list[int]


@dataclass(frozen=True)
class StageTrace:
    """`removed` and `lowered` concern the candidates that led before this stage."""

    stage: str
    remaining: int
    top: list[Scored]
    removed: list[int]
    lowered: list[tuple[int, float, float]]  # a token and its log-probability before and after
    repeats: list[Repeat]


@dataclass(frozen=True)
class Pass:
    start: int  # reply tokens that were final before it
    accepted: int  # guesses after those that it confirmed
    predictions: list[Scored]  # from position `start` on


@dataclass(frozen=True)
class Record:
    token: int
    logprob: float
    alternatives: list[Scored]
    trace: list[StageTrace] | None = None
    taken_back: tuple[tuple[int, str], ...] = ()  # tokens that were drawn here first, and the banned text they led to
