"""Direct preference optimisation, as a loss of your own: prefer the plain answer to the padded one.

tinsmith serve --base-model HuggingFaceTB/SmolLM2-135M-Instruct
python examples/dpo.py
"""

import argparse
import os

import tinker
import torch

BETA = 0.1
PREFERENCES = [  # A question, the chosen reply and the rejected one.
    ("What is 2 + 2?", "4.", "What a great question! I believe that it is 4."),
    ("Is the sun a star?", "Yes.", "I am so glad you asked. It is indeed a star."),
    ("Name a primary colour.", "Red.", "There are so many to choose from, but I pick red."),
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default=os.environ.get("TINKER_BASE_URL") or "http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
args = parser.parse_args()

with tinker.ServiceClient(base_url=args.url, api_key=os.environ.get("TINKER_API_KEY", "tml-local")) as service:
    trainer = service.create_lora_training_client(args.model, rank=8, seed=0).result()
    tokenizer = trainer.get_tokenizer()

    batch = []
    for question, *replies in PREFERENCES:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for text in replies:
            tokens = [*prompt, *tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            in_reply = [float(position >= len(prompt)) for position in range(1, len(tokens))]
            inputs = {"target_tokens": tokens[1:], "weights": in_reply}
            batch.append(tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs))

    def preferences(logprobs: list[torch.Tensor]) -> torch.Tensor:
        """For each pair, the logprob of the chosen reply less that of the rejected one."""
        rows = zip(logprobs, batch, strict=True)
        totals = torch.stack([(row * datum.loss_fn_inputs["weights"].to_torch()).sum() for row, datum in rows])
        return totals[0::2] - totals[1::2]

    # A new adapter changes nothing, so before its first step the model is its own reference.
    outputs = trainer.forward(batch, "cross_entropy").result().loss_fn_outputs
    reference = preferences([output["logprobs"].to_torch() for output in outputs])

    def dpo(_: list[tinker.Datum], logprobs: list[torch.Tensor]) -> tuple[torch.Tensor, dict[str, float]]:
        loss = -torch.nn.functional.logsigmoid(BETA * (preferences(logprobs) - reference)).mean()
        return loss, {"dpo": loss.item()}

    for step in range(1, args.steps + 1):
        loss = trainer.forward_backward_custom(batch, dpo).result().metrics["dpo"]
        trainer.optim_step(tinker.AdamParams(learning_rate=5e-4)).result()
        print(f"step {step}: loss {loss:.4f}")
