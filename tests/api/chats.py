"""Chat requests that are read and answered within the test's process."""

import json

import numpy as np

from tests.support.chats import write_chat_model
from tinsmith.api.openai.options import read_body
from tinsmith.api.openai.replies import Reply
from tinsmith.api.openai.requests import ChatRequest
from tinsmith.families import read_description
from tinsmith.protocol.sampling import Completion, SampleProgress, SampleResult
from tinsmith.weights.tokenizer import Tokenizer

QUESTION = [{"role": "user", "content": "Go."}]


def tool(name="run", strict=None, **parameters):
    function = {"name": name, "parameters": parameters} | ({} if strict is None else {"strict": strict})
    return {"type": "function", "function": function}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class ChatModel:
    """A one-layer random model with a family's template."""

    def __init__(self, folder, family, template=None):
        self.folder = write_chat_model(folder, family, num_hidden_layers=1)
        self.tokenizer = Tokenizer(folder, template)
        self.arch = read_description(folder)

    def read(self, kind=ChatRequest, **options):
        """The request as the reply gets it, and its job."""
        body = {"model": "m"} | ({"messages": QUESTION} if kind is ChatRequest else {}) | options
        request = read_body(kind, json.dumps(body).encode())
        [job] = request.jobs(self.tokenizer, self.arch, 2048 if "max_tokens" not in options else 2**16)
        return request.for_reply(), job

    def prompt(self, **options):
        return self.tokenizer.decode(self.read(**options)[1].prompt.tolist())

    def choice(self, text, **options):
        """The choice for a reply with this text. Streamed a token at a time, it must come to the same."""
        tokens = np.array([*self.tokenizer.encode(text), 0], np.int32)
        request, job = self.read(**options)
        result = SampleResult([Completion(tokens, np.zeros(len(tokens), np.float32), "stop")])
        [whole] = Reply(request, [job], self.tokenizer).whole([result])["choices"]

        request, job = self.read(**options, stream=True)
        reply = Reply(request, [job], self.tokenizer)
        pieces = []
        for token in tokens:
            piece = Completion(token[None], np.zeros(1, np.float32), None if token else "stop")
            pieces += reply.chunk(0, SampleProgress(0, piece))["choices"]
        assert [piece["finish_reason"] for piece in pieces] == [None] * (len(tokens) - 1) + [whole["finish_reason"]]
        for part in ("content", "reasoning_content"):
            assert "".join(piece["delta"].get(part, "") for piece in pieces) == (whole["message"].get(part) or "")
        streamed = [
            (call["index"], call["function"]) for piece in pieces for call in piece["delta"].get("tool_calls", [])
        ]
        assert streamed == list(enumerate(call["function"] for call in whole["message"].get("tool_calls", [])))
        return whole


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
