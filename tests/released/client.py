"""A client of the HTTP routes. Unlike the SDK, it can take over the futures and models of another process."""

import re
from urllib.parse import urlsplit

import httpx
import numpy as np

from tests.released.fixtures import MODEL
from tinsmith.protocol.wire import messages
from tinsmith.protocol.wire.passes import JsonPassRequest

TOKENS = [5, 6, 7, 8, 9, 10, 3, 17]
ADAM = {"learning_rate": 0.02, "eps": 1e-3, "weight_decay": 0.1}
"""With a large eps, Adam does not blow the rounding noise in a near-zero gradient up into a full step."""
POLLS = 6


class Client:
    def __init__(self, server, key):
        self.url = server.url
        headers = {"X-API-Key": key}
        self.http = httpx.Client(base_url=f"{server.url}/api/v1", headers=headers, timeout=120, trust_env=False)

    def get(self, route):
        return self.http.get(route).raise_for_status().json()

    def post(self, route, **body):
        return self.http.post(route, json=body).raise_for_status().json()

    def put_file(self, link, content):
        """The link may name the port of an earlier server."""
        self.http.put(self.url + urlsplit(link).path, content=content).raise_for_status()

    def download(self, path):
        links = self.get(f"{checkpoint_route(path)}/external_weights_urls")["urls"]
        return {name: self.http.get(link).raise_for_status().content for name, link in links.items()}

    def result(self, request_id):
        """The outcome of a future, as plain numbers and text."""
        for _ in range(POLLS):
            response = self.http.post("retrieve_future", json={"request_id": request_id})
            if response.status_code != 408:
                break
        response.raise_for_status()
        if "json" in response.headers["content-type"]:
            return {key: value for key, value in response.json().items() if key != "size_bytes"}
        if ":sample:" in request_id:
            return _read_sample(response.content)
        return _read_pass(response.content)

    def new_session(self, **details):
        return self.post("create_session", **details)["session_id"]

    def new_model(self, session, number, head="logits", **lora):
        new = {"session_id": session, "model_seq_id": number, "base_model": MODEL, "user_metadata": {"head": head}}
        self.post("create_model", lora_config=lora, **new)
        return Model(self, f"{session}:train:{number}")

    def resume(self, session, number, path, optimizer):
        self.post("load_weights", session_id=session, model_seq_id=number, path=path, optimizer=optimizer)
        return Model(self, f"{session}:train:{number}")

    def new_sampler(self, session, number, path=None):
        new = {"session_id": session, "sampling_session_seq_id": number, "model_path": path}
        return self.post("create_sampling_session", **new)["sampling_session_id"]

    def sample(self, sampler, number, **options):
        """Two seeded replies to `TOKENS`, and its logprobs."""
        request = {
            "prompt": _text(TOKENS),
            "sampling_params": {"max_tokens": 5, "seed": 7, "temperature": 0.8, "top_k": 12, "stop": []},
            "num_samples": 2,
            "prompt_logprobs": True,
        }
        return self.post("asample", sampling_session_id=sampler, seq_id=number, **request | options)["request_id"]


class Model:
    """Numbers the requests of one model. Each method submits one, and returns the id of its future."""

    def __init__(self, client, model_id, seq_id=0):
        self.client = client
        self.id = model_id
        self.seq_id = seq_id

    def submit(self, route, **body):
        self.seq_id += 1
        return self.client.post(route, model_id=self.id, seq_id=self.seq_id, **body)["request_id"]

    def forward(self, loss="cross_entropy"):
        return self.submit("forward", forward_input=_batch(loss))

    def backward(self, loss="cross_entropy"):
        return self.submit("forward_backward", forward_backward_input=_batch(loss))

    def step(self):
        return self.submit("optim_step", adam_params=ADAM)

    def reinforce(self, sample_id):
        """`stable_reinforce` on the first reply of a sample, which needs the server's record of that sample."""
        reply = self.client.result(sample_id)["sequences"][0]
        count = len(reply["tokens"])
        before = [0.0] * (len(TOKENS) - 1)
        datum = _datum(TOKENS + reply["tokens"], logprobs=before + reply["logprobs"], advantages=before + [2.0] * count)
        request = JsonPassRequest.model_validate({"forward_input": {"data": [datum], "loss_fn": "stable_reinforce"}})
        message = request.message()
        self.seq_id += 1
        message.model_id = self.id
        message.seq_id = self.seq_id
        spans = message.data[0].target_spans
        spans.add(prompt={"sequence_id": f"{sample_id}:0", "offset": 1, "length": len(before)})
        spans.add(sampled={"sequence_id": f"{sample_id}:0", "length": count})
        headers = {"Content-Type": "application/x-protobuf"}
        response = self.client.http.post("forward_backward", content=message.SerializeToString(), headers=headers)
        return response.raise_for_status().json()["request_id"]

    def train_and_score(self, loss="cross_entropy"):
        futures = {"backward": self.backward(loss), "step": self.step(), "forward": self.forward(loss)}
        return {name: self.client.result(future) for name, future in futures.items()}


def checkpoint_route(path):
    return re.sub(r"tinker://([^/]+)/", r"training_runs/\1/checkpoints/", path)


def _text(tokens):
    return {"chunks": [{"type": "encoded_text", "tokens": tokens}]}


def _datum(tokens, **inputs):
    tensors = {name: {"data": values, "dtype": "float32"} for name, values in inputs.items()}
    tensors["target_tokens"] = {"data": tokens[1:], "dtype": "int64"}
    return {"model_input": _text(tokens[:-1]), "loss_fn_inputs": tensors}


def _batch(loss):
    ones = [1.0] * (len(TOKENS) - 1)
    ramp = np.linspace(-1, 2, len(ones)).tolist()
    inputs = {
        "cross_entropy": {"weights": ones},
        "ppo": {"logprobs": [-2.0] * len(ones), "advantages": ramp},
        "value": {"returns": ramp, "weights": ones},
    }
    config = {"clip_low_threshold": 0.1, "clip_high_threshold": 3.0} if loss == "ppo" else None
    return {"data": [_datum(TOKENS, **inputs[loss])], "loss_fn": loss, "loss_fn_config": config}


def _numbers(content, dtype="<f4"):
    return np.frombuffer(content, dtype).tolist()


def _read_pass(content):
    message = messages.PassResult.FromString(content)
    outputs = {field.name: _numbers(field.batch.data) for field in message.records[0].fields}
    return {**outputs, "metrics": {metric.name: metric.number for metric in message.metrics}}


def _read_sample(content):
    message = messages.SampleResult.FromString(content)
    sequences = [
        {
            "tokens": _numbers(one.tokens, "<i4"),
            "logprobs": _numbers(one.logprobs),
            "top_k": _numbers(one.top_k.logprobs),
        }
        for one in message.sequences
    ]
    return {
        "sequences": sequences,
        "prompt_logprobs": _numbers(message.prompt_logprobs)[1:],
        "prompt_top_k": _numbers(message.prompt_top_k.ids, "<i4"),
        "target_logprobs": _numbers(message.target_logprobs.dense),
        "alternatives": _numbers(message.alternatives.logprobs.dense),
    }
