"""On-policy distillation between two base models with random weights, on one server with default settings.

    python benchmarks/distill.py qwen3.5-4b qwen3.5-9b

The student samples, the teacher scores the samples, and the student trains on the difference. Other flags go to
`tinsmith serve`.
"""

import argparse
import os
import time

import numpy as np
from run import find_model
from tinker import ServiceClient, types
from yardstick import GROUP, datum, ready

from tinsmith.launch import LocalServer, connect

PROMPTS = 4
PROMPT_TOKENS = 128
REPLY_TOKENS = 128
PROMPT_VOCABULARY = 500
ADAM = types.AdamParams(learning_rate=1e-3)


def distill(service: ServiceClient, student: str, teacher: str, steps: int) -> None:
    trainer = ready(service.create_lora_training_client(base_model=student, rank=32))
    scorer = ready(service.create_sampling_client(base_model=teacher))
    prompts = np.random.default_rng(0).integers(2, PROMPT_VOCABULARY, (PROMPTS, PROMPT_TOKENS)).tolist()
    params = types.SamplingParams(max_tokens=REPLY_TOKENS, stop=[])
    unscored = np.zeros(PROMPT_TOKENS - 1, np.float32)
    for step in range(1, steps + 1):
        started = time.perf_counter()
        sampler = ready(trainer.save_weights_and_get_sampling_client())
        groups = [sampler.sample(types.ModelInput.from_ints(prompt), GROUP, params) for prompt in prompts]
        replies = [reply for group in groups for reply in group.result().sequences]
        texts = [prompts[index // GROUP] + list(reply.tokens) for index, reply in enumerate(replies)]
        scorings = [scorer.compute_logprobs(types.ModelInput.from_ints(text)) for text in texts]

        own = np.array([reply.logprobs for reply in replies], np.float32)
        teachers = np.array([scoring.result()[PROMPT_TOKENS:] for scoring in scorings], np.float32)
        data = [
            datum(text, logprobs=np.append(unscored, logprobs), advantages=np.append(unscored, advantages))
            for text, logprobs, advantages in zip(texts, own, teachers - own, strict=True)
        ]
        backward = trainer.forward_backward(data, "importance_sampling")
        update = trainer.optim_step(ADAM)
        backward.result()
        update.result()
        print(f"Step {step}: KL {np.mean(own - teachers):.3f}, {time.perf_counter() - started:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("student")
    parser.add_argument("teacher")
    parser.add_argument("--steps", type=int, default=5)
    args, serve_flags = parser.parse_known_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    student = find_model(args.student, with_weights=False)
    teacher = find_model(args.teacher, with_weights=False)
    with LocalServer(student, "--base-model", teacher, "--random-weights", *serve_flags) as server:
        distill(connect(server.url), student, teacher, args.steps)


if __name__ == "__main__":
    main()
