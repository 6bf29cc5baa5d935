"""What every backend must compute: transformers, PEFT and `torch.optim.AdamW` in float32, one datum at a time."""

import copy
import functools
import inspect
import sys
import warnings

import numpy as np
import peft
import torch
import transformers

from tests.support.reference_experts import add_expert_lora, in_stacks
from tests.support.reference_losses import total_loss

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA_NET = ["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "out_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
MOMENTS = {"first_moments": "exp_avg", "second_moments": "exp_avg_sq"}


@functools.cache
def _pretrained(folder, head):
    if head == "logits":
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    kind = transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    if config.model_type == "qwen3_5_moe_text":  # transformers has no classifier for it.
        model = copy.deepcopy(_pretrained(folder, "logits"))
        del model.lm_head
        model.score = torch.nn.Linear(config.hidden_size, 1, bias=False)
        torch.nn.init.zeros_(model.score.weight)
        return model
    config.num_labels = 1
    model, loaded = kind.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    assert set(loaded["missing_keys"]) <= {"score.weight"}
    if "score.weight" in loaded["missing_keys"]:
        torch.nn.init.zeros_(model.score.weight)
    return model


def load_model(folder, head="logits"):
    model = _pretrained(str(folder), head)
    _keep_to_plain_torch(sys.modules[type(model).__module__])
    return copy.deepcopy(model)


def _keep_to_plain_torch(modeling):
    """On a GPU, transformers would hand its delta rule to fla, whose kernels are among what is tested."""
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        if hasattr(modeling, name):
            setattr(modeling, name, inspect.unwrap(getattr(modeling, name)))


class Joined(torch.nn.Module):
    """Stands in for a delta net's `in_proj_qkv` or `conv1d`, whose q, k and v have become modules beside it."""

    def __init__(self, delta_net, prefix, whole):
        super().__init__()
        self.bias, self.kernel_size = None, getattr(whole, "kernel_size", None)
        self.parts = lambda: [getattr(delta_net, prefix + letter) for letter in "qkv"]
        widths = [delta_net.key_dim, delta_net.key_dim, delta_net.value_dim]
        for letter, weight in zip("qkv", whole.weight.detach().split(widths), strict=True):
            part = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
            part.weight = torch.nn.Parameter(weight.clone())
            setattr(delta_net, prefix + letter, part)

    @property
    def weight(self):
        return torch.cat([part.weight for part in self.parts()])

    def forward(self, x):
        return torch.cat([part(x) for part in self.parts()], dim=-1)


def in_sections(model):
    """The same function, with the tensors that Tinsmith and the hosted service have. PEFT can then adapt each."""
    for delta_net in [module for module in model.modules() if hasattr(module, "in_proj_qkv")]:
        delta_net.in_proj_qkv = Joined(delta_net, "in_proj_", delta_net.in_proj_qkv)
        delta_net.conv1d = Joined(delta_net, "conv1d_", delta_net.conv1d)
    return model


def add_lora(model, **config):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings.*")
        return peft.get_peft_model(model, peft.LoraConfig(**config))


def _targets(spec, modules):
    unembed = ["lm_head"] * (spec.train_unembed and spec.head == "logits")
    endings = (ATTENTION + DELTA_NET) * spec.train_attn + MLP * spec.train_mlp + unembed
    return [name for name in modules if name.rpartition(".")[2] in endings]


def sequence_logits(model, tokens):
    """[T, vocabulary]; for a classifier, the value at each token as [T, 1]."""
    tokens = torch.tensor(np.asarray(tokens)[None], dtype=torch.long)
    if hasattr(model, "score"):
        return model.score(model.get_decoder()(tokens).last_hidden_state)[0]
    return model(tokens).logits[0]


def log_softmax(logits):
    """In float64: over a real vocabulary, the rounding of torch's float32 sum alone moves gradients by over 1e-4."""
    return logits.double().log_softmax(-1).float()


class Reference:
    """The model of a `ModelSpec`, or without one the base model. Tensors go by their names in a checkpoint."""

    def __init__(self, folder, spec=None, weights=None):
        self.head = spec.head if spec else "logits"
        self.model = in_sections(load_model(folder, self.head))
        names = {name for name, module in self.model.named_modules() if isinstance(module, torch.nn.Linear)}
        stacks = in_stacks(self.model)
        if spec and spec.rank:
            modules = spec.modules or [(name, spec.rank, spec.alpha) for name in _targets(spec, [*names, *stacks])]
            ranks = {name: rank for name, rank, _ in modules if name not in stacks}
            alphas = {name: alpha for name, _, alpha in modules if name not in stacks}
            self.model.requires_grad_(False)
            if ranks:
                add_lora(self.model, target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=alphas)
            for name, rank, alpha in modules:
                if name in stacks:
                    add_expert_lora(stacks[name], rank, alpha)
        prefix = "base_model.model." if spec and spec.rank else ""
        trained = {name: tensor for name, tensor in self.model.named_parameters() if tensor.requires_grad}
        self.parameters = {prefix + name.replace(".default", ""): tensor for name, tensor in trained.items()}
        if self.head == "value":
            self.parameters["score.weight"] = self.model.score.weight.requires_grad_()
        for name, tensor in (weights or {}).items():
            self.parameters[name].data.copy_(torch.tensor(tensor))
        self._optimizer = torch.optim.AdamW(self.parameters.values())

    def read(self, part="weights"):
        def select(tensor):
            if part in MOMENTS:
                return self._optimizer.state[tensor][MOMENTS[part]]
            return tensor if part == "weights" else tensor.grad

        return {name: select(tensor).detach().numpy().copy() for name, tensor in self.parameters.items()}

    @torch.no_grad()
    def logprobs(self, tokens, temperature=1.0):
        """[T, vocabulary]: what follows each token."""
        return log_softmax(sequence_logits(self.model, tokens) / temperature).numpy()

    def run(self, examples, backward=False):
        with torch.set_grad_enabled(backward):
            datums = np.split(examples.tokens, np.cumsum(examples.lengths)[:-1])
            scores = torch.cat([sequence_logits(self.model, tokens) for tokens in datums])
            if self.head == "logits":
                logits = scores / examples.temperature
                scores = log_softmax(logits).gather(1, torch.tensor(examples.targets, dtype=torch.long))
                if examples.entropy_coefficient is not None:
                    entropy = torch.distributions.Categorical(logits=logits.double()).entropy()
                    scores = torch.cat([scores, entropy.float()[:, None]], dim=1)
            if backward:
                total_loss(examples, scores).backward()
        return scores.detach().numpy()

    def step(self, adam):
        """Returns the gradient's norm before clipping."""
        self._optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), adam.grad_clip_norm or float("inf"))
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def greedy(self, prompt, count):
        """Exactly `count` tokens; no token ends the text."""
        tokens = torch.tensor(np.asarray(prompt)[None], dtype=torch.long)
        self.model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count)
        return self.model.generate(tokens, attention_mask=torch.ones_like(tokens))[0, len(prompt) :].tolist()
