"""The yardstick's workloads on transformers + PEFT, in one process and without a server, and the device's ceilings.

    python benchmarks/baseline.py MODEL --only sft rollout

Training takes length-sorted micro-batches of 8. Sampling takes all sequences in one `generate` call.
Prints one JSON line for the ceilings, then one for each workload.
"""

import argparse
import json
import time

import numpy as np
import peft
import torch
import transformers
from yardstick import GROUP, Step, measure, rollout_lengths, sft_lengths

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
MICRO_BATCH = 8
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


def seconds_for(work, repeats: int) -> float:
    work().sum().item()
    start = time.perf_counter()
    for _ in range(repeats):
        result = work()
    result.view(-1)[0].item()
    return (time.perf_counter() - start) / repeats


def ceilings() -> dict[str, float]:
    """Arithmetic from a large matrix product, and bandwidth from a large copy, counting bytes read and written."""
    side, repeats = (8192, 10) if DEVICE == "cuda" else (2048, 3)
    matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    source = torch.randn(8 * side * side, device=DEVICE, dtype=DTYPE)
    target = torch.empty_like(source)
    return {
        "flops": 2 * side**3 / seconds_for(lambda: matrix @ matrix, repeats),
        "bytes_per_second": 2 * source.nbytes / seconds_for(lambda: target.copy_(source), repeats),
        "itemsize": DTYPE.itemsize,
    }


class StopEach(transformers.StoppingCriteria):
    def __init__(self, totals: torch.Tensor) -> None:
        self._totals = totals

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: object) -> torch.Tensor:
        return self._totals <= input_ids.shape[1]


class Baseline:
    def __init__(self, model: str, scale: float) -> None:
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE)
        self._lora = peft.LoraConfig(r=32, lora_alpha=32, target_modules=MODULES)
        self._model = peft.get_peft_model(base, self._lora)
        self._optimizers = {"default": self._optimizer()}
        self._vocab, self._scale = base.config.vocab_size, scale

    def latency(self) -> Step:
        return lambda: self._sft([32])

    def sft(self) -> Step:
        return lambda: self._sft(sft_lengths(64, self._scale))

    def tenants(self) -> Step:
        for name in map(str, range(8)):
            self._model.add_adapter(name, self._lora)
            self._model.set_adapter(name)
            self._optimizers[name] = self._optimizer()
        lengths = sft_lengths(32, self._scale)
        return lambda: {"tokens": sum(self._sft(lengths[i::8], str(i))["tokens"] for i in range(8))}

    def rollout(self) -> Step:
        return lambda: {"tokens": sum(len(tokens) - prompt for tokens, prompt in self._sample())}

    def rl(self) -> Step:
        def step() -> dict[str, float]:
            rollouts = self._sample()
            self._train(rollouts, "default")
            return {"tokens": sum(len(tokens) - prompt for tokens, prompt in rollouts)}

        return step

    def _optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self._model.parameters() if p.requires_grad], lr=1e-4, fused=True)

    def _sft(self, lengths: list[int], adapter: str = "default") -> dict[str, float]:
        self._train([(torch.randint(2, self._vocab, (n + 1,)), n // 3 + 1) for n in lengths], adapter)
        return {"tokens": sum(lengths)}

    def _train(self, examples: list[tuple[torch.Tensor, int]], adapter: str) -> None:
        """Each example is its tokens, and how many of them are a prompt."""
        if self._model.active_adapter != adapter:
            self._model.set_adapter(adapter)
        examples = sorted(examples, key=lambda example: len(example[0]))
        for start in range(0, len(examples), MICRO_BATCH):
            batch = examples[start : start + MICRO_BATCH]
            tokens = torch.nn.utils.rnn.pad_sequence([tokens for tokens, _ in batch], batch_first=True)
            labels = torch.full_like(tokens, -100)
            for row, (own, prompt) in enumerate(batch):
                labels[row, prompt : len(own)] = own[prompt:]
            loss = self._model(tokens.to(DEVICE), labels=labels.to(DEVICE), use_cache=False).loss
            loss.backward()
        self._optimizers[adapter].step()
        self._optimizers[adapter].zero_grad()
        loss.item()

    def _sample(self) -> list[tuple[torch.Tensor, int]]:
        self._model.set_adapter("default")
        prompts, replies = torch.from_numpy(np.repeat(rollout_lengths(32, self._scale), GROUP, axis=0)).T
        width = int(prompts.max())
        output = self._model.generate(
            torch.randint(2, self._vocab, (32, width), device=DEVICE).repeat_interleave(GROUP, dim=0),
            attention_mask=(torch.arange(width) >= width - prompts[:, None]).to(DEVICE),
            max_new_tokens=int(replies.max()),
            stopping_criteria=[StopEach((width + replies).to(DEVICE))],
            do_sample=True,
            top_k=0,
            pad_token_id=0,
        ).cpu()
        return [(row[width - p : width + r], int(p)) for row, p, r in zip(output, prompts, replies, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[])
    args = parser.parse_args()
    print(json.dumps({"workload": "ceilings", **ceilings()}), flush=True)
    baseline = Baseline(args.model, args.scale) if args.only else None
    for name in args.only:
        print(json.dumps({"workload": name, **measure(getattr(baseline, name)(), args.repeats)}), flush=True)
