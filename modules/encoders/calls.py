"""The calls that the server makes to an encoder's process. Torch is imported only in that process."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from modules.encoders.job import Kind
from modules.errors import LoadError, TillerError
from modules.loaders.options import LoadOptions

if TYPE_CHECKING:
    from modules.encoders.model import EncoderModel

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@dataclass
class EncoderCalls:
    kind: Kind
    name: str
    options: LoadOptions

    def __call__(self, method: Literal["tokenise", "run"], *arguments: Any) -> Any:
        return getattr(self._model, method)(*arguments)

    @cached_property
    def _model(self) -> "EncoderModel":
        from modules.encoders.model import open_encoder

        try:
            return open_encoder(self.kind, self.name, self.options)
        except TillerError:
            raise
        except Exception as error:
            raise LoadError(f"--{self.kind}-model {self.name} cannot be loaded: {str(error)[:300]}") from None
