"""Refuses a plan whose weights do not fit, before any of them is read."""

from modules.hardware.free_memory import check_memory
from modules.loaders.planning.plan import Plan
from modules.loaders.precision import AS_STORED, INT8, NF4


def require_memory(plan: Plan) -> None:
    """A GGUF file is never refused, because its plan leaves weights that do not fit on the disk."""
    if plan.files.format == "gguf":
        return
    advice = "a GGUF file or a smaller model"
    if plan.precision not in (INT8, NF4, AS_STORED):
        advice = f"--quantize {'int8' if plan.device == 'cpu' else 'nf4'}, {advice}"
    free_on_cards = sum(card.free_bytes for card in plan.cards) if plan.cards else None
    check_memory(plan.files.name, plan.memory.weights, f"in {plan.precision.name}", advice, free_on_cards)
