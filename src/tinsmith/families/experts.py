"""A mixture of experts: many small MLPs, of which a router picks a few for each token."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tinsmith.errors import UserError
from tinsmith.families.config import Config
from tinsmith.families.tensors import INPUTS, OUTPUTS, FusedLinear, HeadWeight, Linear, LoraGroup, Norm, Split


@dataclass(frozen=True)
class ClampedSwiGlu:
    """gpt-oss's activation: `gate * sigmoid(alpha * gate) * (up + 1)`.

    Before that, `gate` is clamped from above at `limit`, and `up` from both sides.
    """

    alpha: float
    limit: float


@dataclass(frozen=True)
class ExpertsConfig:
    """A sparse MLP. Each token's output is the weighted sum of the `top_k` experts that the router scores highest.

    The weights are the softmax of the router's scores. An expert takes every token that picks it.
    The tensor table stacks the experts' gate, up and down matrices in one tensor each, whatever the files do.
    """

    name: ClassVar[str] = "mlp"
    lora_group: ClassVar[LoraGroup] = "mlp"

    hidden_size: int
    intermediate_size: int
    """The width of one expert."""
    num_experts: int
    top_k: int
    normalized: bool = True
    """Whether the chosen experts' weights are scaled to add up to 1."""
    shared_size: int = 0
    """The width of a further MLP that every token passes, and that a sigmoid gate scales. 0 is none."""
    bias: bool = False
    """Whether the router and the experts have biases."""
    clamped: ClampedSwiGlu | None = None
    """The experts' activation, if it is not plain SwiGLU."""
    router_module: str = "mlp.gate"
    expert_parallel_size: int = 1
    """In one rank's part of a model: among how many ranks the experts are divided."""

    @property
    def local_experts(self) -> int:
        """How many experts this part holds. The router always scores all of them."""
        return self.num_experts // self.expert_parallel_size

    @property
    def projections(self) -> tuple[FusedLinear, ...]:
        hidden = self.hidden_size
        router = Linear(self.router_module, self.num_experts, hidden, split=None)
        gate, up, down = _swiglu_linears("mlp.experts", hidden, self.intermediate_size)
        routed = (
            FusedLinear("router", (router,), self.bias, adapted=False),
            FusedLinear("expert_gate", (gate,), self.bias, experts=self.local_experts),
            FusedLinear("expert_up", (up,), self.bias, experts=self.local_experts),
            FusedLinear("expert_down", (down,), self.bias, experts=self.local_experts),
        )
        if not self.shared_size:
            return routed
        gate, up, down = _swiglu_linears("mlp.shared_expert", hidden, self.shared_size)
        shared_gate = Linear("mlp.shared_expert_gate", 1, hidden, split=None)
        return (
            *routed,
            FusedLinear("gate_up", (gate, up), bias=False),
            FusedLinear("down", (down,), bias=False),
            FusedLinear("shared_gate", (shared_gate,), bias=False, adapted=False),
        )

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ()

    @property
    def head_weights(self) -> tuple[HeadWeight, ...]:
        return ()

    @property
    def activation_width(self) -> int:
        """For each chosen expert, its input, its last bias, and gate, up and their product. Then the router's."""
        inputs_and_biases = 2 if self.bias else 1
        routed = self.top_k * (inputs_and_biases * self.hidden_size + 3 * self.intermediate_size)
        router = 2 * (self.hidden_size + self.num_experts)
        shared = 4 * self.shared_size
        return routed + router + shared

    def require_divisible(self, size: int, key: str) -> None:
        for what, width in (("experts' width", self.intermediate_size), ("shared expert's width", self.shared_size)):
            if width % size:
                raise UserError(f"{key} is {size}, which must divide the {what} of {width}.")

    def narrowed(self, size: int) -> Self:
        return replace(self, intermediate_size=self.intermediate_size // size, shared_size=self.shared_size // size)

    def stored_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "num_experts": self.num_experts,
            "experts_per_token": self.top_k,
            "expert_size": self.intermediate_size,
            "shared_expert_size": self.shared_size,
            "normalized_routing": self.normalized,
            "expert_bias": self.bias,
        }
        if self.clamped:
            settings |= {"swiglu_alpha": self.clamped.alpha, "swiglu_limit": self.clamped.limit}
        return settings


def read_experts(config: Config, width_key: str, **options: Any) -> ExpertsConfig:
    """`width_key` names the width of one expert. transformers takes either of two keys for their count."""
    num_experts = count_experts(config)
    top_k = config["num_experts_per_tok"]
    if not 1 <= top_k <= num_experts:
        raise UserError(f"num_experts_per_tok is {top_k}, but must be from 1 to the {num_experts} experts.")
    return ExpertsConfig(config["hidden_size"], config[width_key], num_experts, top_k, **options)


def count_experts(config: Config) -> int:
    if "num_experts" in config:
        return config["num_experts"]
    return config["num_local_experts"]


def _swiglu_linears(module: str, hidden: int, width: int) -> tuple[Linear, Linear, Linear]:
    gate = Linear(f"{module}.gate_proj", width, hidden, Split(OUTPUTS, width))
    up = Linear(f"{module}.up_proj", width, hidden, Split(OUTPUTS, width))
    down = Linear(f"{module}.down_proj", hidden, width, Split(INPUTS, width))
    return gate, up, down
