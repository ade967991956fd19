"""The parts that work on each token by itself."""

from dataclasses import dataclass
from typing import NamedTuple

from modules.models.layers.linear import Linear
from modules.models.model_files import Shape


class ClampedGate(NamedTuple):
    """gpt-oss computes `gate * sigmoid(slope * gate) * (up + 1)`, after it has clamped both to the limit."""

    slope: float
    limit: float


@dataclass(frozen=True)
class Mlp:
    size: int
    activation: str | ClampedGate  # A string is the name that transformers gives it.
    has_bias: bool = False
    is_gated: bool = True
    name: str = "mlp"

    def linears(self, hidden: int) -> list[Linear]:
        """Returns the gate if there is one, the up projection and the down projection."""
        roles = ("gate", "up") if self.is_gated else ("up",)
        ups = [Linear(f"{self.name}.{role}_proj", self.size, hidden, self.has_bias) for role in roles]
        return [*ups, Linear(f"{self.name}.down_proj", hidden, self.size, self.has_bias)]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        return {}


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. A router chooses some of them for each token, and gives each a share of the result."""

    expert: Mlp
    count: int
    per_token: int
    normalises_shares: bool = True  # The shares of a token's chosen experts add up to 1, before `share_scale`.
    share_scale: float = 1.0
    uses_sigmoid: bool = False  # A share is the sigmoid of the router's logit. Otherwise it is the softmax.
    router_bias: bool = False
    choice_bias: bool = False  # A bias is added to the sigmoids to choose the experts, but not to their shares.
    shared: Mlp | None = None  # Every token goes through this expert too.
    shared_has_gate: bool = False
    # In Gemma 4 the router and the routed experts read the residual stream through norms of their own. The results of
    # the shared expert and of the routed ones are each normed before they are added.
    has_own_norms: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count:
            raise ValueError("it uses experts that it does not have")

    def routers(self, hidden: int) -> list[Linear]:
        """Returns the router, and then the shared expert's gate if there is one."""
        router = Linear("mlp.gate", self.count, hidden, self.router_bias, is_sensitive=True)
        return [router] + [Linear("mlp.shared_expert_gate", 1, hidden, is_sensitive=True)] * self.shared_has_gate

    def routed(self, hidden: int) -> list[Linear]:
        return [linear._replace(stack=self.count) for linear in self.expert.linears(hidden)]

    def linears(self, hidden: int) -> list[Linear]:
        return [*self.routers(hidden), *self.routed(hidden), *(self.shared.linears(hidden) if self.shared else ())]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        norms = dict.fromkeys((ROUTER_NORM, ROUTED_NORM, SHARED_POST_NORM, ROUTED_POST_NORM), (hidden,))
        return {**(norms if self.has_own_norms else {}), **({CHOICE_BIAS: (self.count,)} if self.choice_bias else {})}


CHOICE_BIAS = "mlp.gate.e_score_correction_bias"
ROUTER_NORM, ROUTED_NORM = "router.scale", "pre_feedforward_layernorm_2.weight"
SHARED_POST_NORM, ROUTED_POST_NORM = "post_feedforward_layernorm_1.weight", "post_feedforward_layernorm_2.weight"


@dataclass(frozen=True)
class LayerEmbedding:
    """Gemma 4's small models give each token an embedding for each layer, which the residual stream gates."""

    size: int
    activation: str

    def linears(self, hidden: int) -> list[Linear]:
        return [Linear("per_layer_input_gate", self.size, hidden), Linear("per_layer_projection", hidden, self.size)]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        return {}
