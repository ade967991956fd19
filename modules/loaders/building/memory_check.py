"""Refuses a plan whose weights do not fit, before any of them is read."""

from modules.hardware.free_memory import check_memory
from modules.loaders.planning.plan import GgufPlan, Plan
from modules.loaders.precision import AS_STORED, INT8, NF4


def require_memory(plan: Plan) -> None:
    if plan.files.format == "gguf":
        form = "beside its part on the GPU" if isinstance(plan, GgufPlan) and plan.placement else "as it is"
        advice = "a smaller quantisation or a smaller model"
    else:
        form, advice = f"in {plan.precision.name}", "a GGUF file or a smaller model"
        if plan.precision not in (INT8, NF4, AS_STORED):
            advice = f"--quantize {'int8' if plan.device == 'cpu' else 'nf4'}, {advice}"
    free_on_cards = sum(card.free_bytes for card in plan.cards) if plan.cards else None
    check_memory(plan.files.name, plan.required_bytes, form, advice, free_on_cards)
