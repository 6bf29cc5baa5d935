"""Trains, samples, saves, resumes and downloads with whichever SDK is first on the path, and prints what it saw."""

import io
import json
import pickle
import sys
import tarfile
import urllib.request

sys.modules["torch"] = None  # The SDK works without it, and starts seconds sooner.

import tinker  # noqa: E402
from tinker import types  # noqa: E402

PROMPT = types.ModelInput.from_ints([5, 6, 7, 8, 9, 10])
DATA = [
    types.Datum(types.ModelInput.from_ints([5, 6, 7, 8, 9]), {"target_tokens": [6, 7, 8, 9, 10], "weights": [1.0] * 5})
]


def made(client):
    return client.result() if hasattr(client, "result") else client


def step(trainer):
    trainer.forward_backward(DATA, "cross_entropy")
    trainer.optim_step(types.AdamParams(learning_rate=0.01))
    return trainer.forward(DATA, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()


service = tinker.ServiceClient()
trainer = made(service.create_lora_training_client(sys.argv[1], rank=4, seed=1))
step(trainer)
state = trainer.save_state("one").result().path
seen = {"version": tinker.__version__, "trained": step(trainer)}
sampler = pickle.loads(pickle.dumps(made(trainer.save_weights_and_get_sampling_client())))
seen["scored"] = sampler.compute_logprobs(PROMPT).result()[1:]
named = trainer.save_weights_for_sampler("two").result().path
params = types.SamplingParams(max_tokens=3, temperature=0, stop=[])
seen["sampled"] = made(service.create_sampling_client(named)).sample(PROMPT, 2, params).result().sequences[1].tokens
seen["resumed"] = step(made(service.create_training_client_from_state_with_optimizer(state)))
if hasattr(trainer, "load_state_with_optimizer"):
    trainer.load_state_with_optimizer(state).result()
    seen["loaded in place"] = step(trainer)
rest = service.create_rest_client()
if hasattr(rest, "get_checkpoint_archive_url_from_tinker_path"):
    url = rest.get_checkpoint_archive_url_from_tinker_path(named).result().url
    with urllib.request.urlopen(url) as response, tarfile.open(fileobj=io.BytesIO(response.read())) as archive:
        seen["archive"] = sorted(archive.getnames())
print(json.dumps(seen))
