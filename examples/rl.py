"""Reinforcement learning: reward short replies, against the others to the same prompt.

tinsmith serve --base-model HuggingFaceTB/SmolLM2-135M-Instruct
python examples/rl.py
"""

import argparse
import os

import numpy as np
import tinker

QUESTIONS = ["What colour is the sky?", "Name a fruit.", "Is ice cold?", "Say hello."]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default=os.environ.get("TINKER_BASE_URL") or "http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
args = parser.parse_args()

with tinker.ServiceClient(base_url=args.url, api_key=os.environ.get("TINKER_API_KEY", "tml-local")) as service:
    trainer = service.create_lora_training_client(args.model, rank=8, seed=0).result()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = trainer.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    for step in range(1, args.steps + 1):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        groups = [
            sampler.sample(tinker.ModelInput.from_ints(prompt), 6, tinker.SamplingParams(max_tokens=20, seed=seed))
            for seed, prompt in enumerate(prompts, step * len(prompts))
        ]
        batch, lengths = [], []
        for prompt, group in zip(prompts, groups, strict=True):
            replies = group.result().sequences
            rewards = np.array([-len(reply.tokens) for reply in replies])
            lengths += [len(reply.tokens) for reply in replies]
            for reply, advantage in zip(replies, rewards - rewards.mean(), strict=True):
                tokens, unscored = prompt + reply.tokens, [0.0] * (len(prompt) - 1)
                inputs = {
                    "target_tokens": tokens[1:],
                    "logprobs": unscored + reply.logprobs,
                    "advantages": unscored + [advantage] * len(reply.tokens),
                }
                batch.append(tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs))
        passed = trainer.forward_backward(batch, "importance_sampling")
        stepped = trainer.optim_step(tinker.AdamParams(learning_rate=1e-3))
        passed.result()
        stepped.result()
        print(f"step {step}: mean reply length {np.mean(lengths):.2f}")
