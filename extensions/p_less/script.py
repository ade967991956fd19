"""p-less sampling (arXiv 2509.23234): a cut that follows the model's doubt, and has nothing to tune."""

from pydantic import BaseModel, Field

from modules.extensions.interface import Candidates, Extension, Processor, Stage


class PLessSettings(BaseModel):
    p_less: bool = Field(True, description="Keeps the tokens that are as likely as two draws are to agree.")


class PLess(Processor):
    def apply(self, candidates: Candidates) -> None:
        probabilities = candidates.probabilities()
        agreement = (probabilities * probabilities).sum()
        # The `min` keeps the top token even if rounding puts the threshold above it.
        candidates.keep(probabilities >= min(agreement, probabilities.max()))


extension = Extension(
    settings=PLessSettings,
    stages=[
        Stage(
            name="p_less",
            build=lambda settings, context: PLess(),
            is_on=lambda settings: settings.p_less,
            after="min_p",
            in_greedy=False,
        )
    ],
)
