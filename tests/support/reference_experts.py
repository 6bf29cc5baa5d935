"""transformers' experts, with the tensors that Tinsmith and the hosted service have. Their arithmetic stays its own."""

import torch


class Stack(torch.nn.Module):
    """The gate, up or down matrices of all the experts, as [experts, outputs, inputs], and perhaps an adapter."""

    def __init__(self, weight, bias, is_down):
        super().__init__()
        self.weight = torch.nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone())
        self.is_down = is_down
        self.scale = None

    def merged(self):
        if self.scale is None:
            return self.weight
        return (self.weight + self.scale * self.lora_B.weight @ self.lora_A.weight).to(self.weight.dtype)


def add_expert_lora(stack, rank, alpha):
    """The experts share the matrix that touches the model's width."""
    experts, outputs, inputs = stack.weight.shape
    a_stack, b_stack = ([experts], []) if stack.is_down else ([], [experts])
    stack.lora_A, stack.lora_B = torch.nn.Module(), torch.nn.Module()
    stack.lora_A.weight = torch.nn.Parameter(torch.randn(*a_stack, rank, inputs) * inputs**-0.5)
    stack.lora_B.weight = torch.nn.Parameter(torch.zeros(*b_stack, outputs, rank))
    stack.scale = alpha / rank


def in_stacks(model):
    """Replace the experts' fused parameters by `Stack`s, which are fused again for each call. Returns them by name."""
    for experts in [module for module in model.modules() if hasattr(module, "gate_up_proj")]:
        fused = {name: experts._parameters.pop(name) for name in list(experts._parameters)}
        if "down_proj_bias" in fused:  # gpt-oss multiplies from the right, and interleaves gate and up.
            gate_up, biases = fused["gate_up_proj"].mT, fused["gate_up_proj_bias"]
            gate, up = (Stack(gate_up[:, first::2], biases[:, first::2], False) for first in (0, 1))
            down = Stack(fused["down_proj"].mT, fused["down_proj_bias"], True)
        else:
            gate, up = (Stack(half, None, False) for half in fused["gate_up_proj"].chunk(2, dim=1))
            down = Stack(fused["down_proj"], None, True)
        experts.gate_proj, experts.up_proj, experts.down_proj = gate, up, down
        experts.register_forward_pre_hook(_fuse)
        experts.register_forward_hook(_unfuse)
    return {name: module for name, module in model.named_modules() if isinstance(module, Stack)}


def _fuse(experts, _):
    gate, up, down = experts.gate_proj, experts.up_proj, experts.down_proj
    if down.bias is None:
        fused = dict(gate_up_proj=torch.cat([gate.merged(), up.merged()], dim=1), down_proj=down.merged())
    else:
        fused = dict(
            gate_up_proj=torch.stack([gate.merged(), up.merged()], dim=2).flatten(1, 2).mT,
            gate_up_proj_bias=torch.stack([gate.bias, up.bias], dim=2).flatten(1),
            down_proj=down.merged().mT,
            down_proj_bias=down.bias,
        )
    vars(experts).update(fused)


def _unfuse(experts, *_):
    del vars(experts)["down_proj"]  # It hides the `Stack` of that name.
