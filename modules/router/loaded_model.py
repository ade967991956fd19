"""What the web process has of the model that the worker runs."""

from collections.abc import Callable, Sequence
from typing import Any

from modules.extensions.registry import Extensions
from modules.loaders.contract import ModelInfo
from modules.router.prompts import PromptBuilder
from modules.router.sandbox import Sandbox
from modules.text.grammar import GrammarCompiler


class LoadedModel:
    def __init__(self, info: ModelInfo, extensions: Extensions, speculations: Sequence[str]) -> None:
        self.info, self.vocabulary, self.extensions = info, info.vocabulary, extensions
        self.speculations = speculations  # the methods that it can use
        self.prompts = PromptBuilder(info, extensions)
        self.check_grammar: Callable[[str, Any], str] = Sandbox(GrammarCompiler(info.vocabulary).check)
