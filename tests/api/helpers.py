"""Small SDK calls, and plain HTTP for what the SDK would never send."""

import httpx
import numpy as np
from tinker import types

PROMPT = [5, 6, 7, 8, 9, 10]
TEACHER = "someone/teacher"
"""The second base model of the fixture `two_bases`."""
BIG_STEP = types.AdamParams(learning_rate=0.01)


def text(tokens=PROMPT):
    return types.ModelInput.from_ints([int(token) for token in tokens])


def datum(tokens=PROMPT, **inputs):
    """Predicts each next token, with weights of one unless other inputs are given."""
    inputs = inputs or {"weights": np.ones(len(tokens) - 1, np.float32)}
    return types.Datum(text(tokens[:-1]), {"target_tokens": np.array(tokens[1:], np.int64), **inputs})


def new_trainer(service, server, **options):
    return service.create_lora_training_client(server.base_model, **{"rank": 4, "seed": 1, **options}).result()


def train(trainer):
    backward, step = trainer.forward_backward([datum()], "cross_entropy"), trainer.optim_step(BIG_STEP)
    return backward.result(), step.result()


def trained(service, server, **options):
    """After two steps, both matrices of each adapter have moved."""
    trainer = new_trainer(service, server, **options)
    train(trainer)
    train(trainer)
    return trainer


def logprobs(client):
    """Of `PROMPT` after its first token, from a trainer or a sampler."""
    if hasattr(client, "compute_logprobs"):
        return np.array(client.compute_logprobs(text()).result()[1:])
    return client.forward([datum()], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


class Http(httpx.Client):
    def __init__(self, server, key=None):
        headers = {"X-API-Key": key} if key else {}
        super().__init__(base_url=f"{server.url}/api/v1", headers=headers, timeout=120, trust_env=False, verify=False)
        self.base_model = server.base_model

    def call(self, route, **body):
        return self.post(route, json=body).raise_for_status().json()

    def wait(self, acknowledgement):
        while (response := self.post("retrieve_future", json=acknowledgement)).status_code == 408:
            pass
        return response.raise_for_status()

    def new_model(self):
        """The ids of a new session and of a model in it."""
        session = self.call("create_session")["session_id"]
        new = {"model_seq_id": 0, "base_model": self.base_model, "lora_config": {"rank": 4, "seed": 1}}
        return session, self.wait(self.call("create_model", session_id=session, **new)).json()["model_id"]


def json_pass(tokens=PROMPT):
    """The input of a pass as SDK 0.22 sends it."""
    inputs = {
        "target_tokens": {"data": tokens[1:], "dtype": "int64"},
        "weights": {"data": [1.0] * (len(tokens) - 1), "dtype": "float32", "shape": [len(tokens) - 1]},
    }
    model_input = {"chunks": [{"type": "encoded_text", "tokens": tokens[:-1]}]}
    return {"data": [{"model_input": model_input, "loss_fn_inputs": inputs}], "loss_fn": "cross_entropy"}
