"""What every backend must compute: transformers, PEFT and `torch.optim.AdamW` in float32, one datum at a time."""

import copy
import functools
import warnings

import numpy as np
import peft
import torch
import transformers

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
    config.num_labels = 1
    model, loaded = kind.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    assert set(loaded["missing_keys"]) <= {"score.weight"}
    if "score.weight" in loaded["missing_keys"]:
        torch.nn.init.zeros_(model.score.weight)
    return model


def load_model(folder, head="logits"):
    return copy.deepcopy(_pretrained(str(folder), head))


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
        self.model = trained = in_sections(load_model(folder, self.head))
        if spec and spec.modules:
            ranks = {name: rank for name, rank, _ in spec.modules}
            alphas = {name: alpha for name, _, alpha in spec.modules}
            trained = add_lora(self.model, target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=alphas)
        elif spec and spec.rank:
            unembed = ["lm_head"] * (spec.train_unembed and self.head == "logits")
            has_delta_nets = any(isinstance(module, Joined) for module in self.model.modules())
            targets = (ATTENTION + DELTA_NET * has_delta_nets) * spec.train_attn + MLP * spec.train_mlp + unembed
            trained = add_lora(self.model, r=spec.rank, lora_alpha=spec.alpha, target_modules=targets)
        self.parameters = {
            name.replace(".default", ""): tensor for name, tensor in trained.named_parameters() if tensor.requires_grad
        }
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
