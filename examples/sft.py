"""Supervised fine-tuning: teach a model to answer in one word.

tinsmith serve --base-model HuggingFaceTB/SmolLM2-135M-Instruct
python examples/sft.py
"""

import argparse
import os

import tinker

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default=os.environ.get("TINKER_BASE_URL") or "http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
args = parser.parse_args()

with tinker.ServiceClient(base_url=args.url, api_key=os.environ.get("TINKER_API_KEY", "tml-local")) as service:
    trainer = service.create_lora_training_client(args.model, rank=8, seed=0).result()
    tokenizer = trainer.get_tokenizer()

    def ask(country: str) -> list[int]:
        chat = [{"role": "user", "content": f"What is the capital of {country}?"}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    batch, counted = [], 0
    for country, capital in CAPITALS.items():
        prompt, reply = ask(country), [*tokenizer.encode(capital, add_special_tokens=False), tokenizer.eos_token_id]
        tokens, weights = prompt + reply, [0.0] * len(prompt) + [1.0] * len(reply)
        # Each input token predicts the next one, and only the reply carries weight.
        inputs = {"target_tokens": tokens[1:], "weights": weights[1:]}
        batch.append(tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs))
        counted += len(reply)

    for step in range(1, args.steps + 1):
        passed = trainer.forward_backward(batch, "cross_entropy")
        stepped = trainer.optim_step(tinker.AdamParams(learning_rate=5e-4))
        print(f"step {step}: loss {passed.result().metrics['loss:sum'] / counted:.4f}")
        stepped.result()

    path = trainer.save_weights_for_sampler("one-word").result().path
    sampler = service.create_sampling_client(path).result()
    greedy = tinker.SamplingParams(max_tokens=16, temperature=0)
    answer = sampler.sample(tinker.ModelInput.from_ints(ask("Italy")), 1, greedy).result().sequences[0]
    print(f"{path} says that the capital of Italy is {tokenizer.decode(answer.tokens, skip_special_tokens=True)!r}")
