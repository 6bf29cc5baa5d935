"""A small HTTP server that answers as vLLM does, from a table of next-token logits, and can be made to misbehave."""

import asyncio
import json
from pathlib import Path

import numpy as np
from aiohttp import web

from tests.samplers.remote.fake import MAX_RANK, MAX_TOKENS, TABLE, FakeServer, logprobs_after, read_tensors
from tests.support.models import VOCAB
from tinsmith.samplers.vllm.dialect import EXTENDED_MODEL


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class FakeVllm(FakeServer):
    """`mode` is vLLM's logprobs mode, or `extended`."""

    def __init__(self, mode="extended", table=TABLE, lora=True, adapts=True):
        self.mode, self.table, self.lora, self.adapts = mode, table, lora, adapts
        self.cap = MAX_TOKENS
        super().__init__()

    async def _route(self, request):
        body = await request.json() if request.method == "POST" else None
        match request.path:
            case "/v1/models":
                base = {"id": EXTENDED_MODEL if self.mode == "extended" else "base", "max_model_len": MAX_TOKENS}
                return web.json_response({"data": [base, *({"id": name, "parent": "base"} for name in self.adapters)]})
            case "/v1/load_lora_adapter" if self.lora:
                folder = Path(body["lora_path"])
                if (rank := json.loads((folder / "adapter_config.json").read_text())["r"]) > MAX_RANK:
                    return refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {MAX_RANK}.")
                self.adapters[body["lora_name"]] = read_tensors(folder) * self.adapts
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/collective_rpc" if self.mode == "extended":
                self.weights = read_tensors(*body["args"])
                self.swaps += body["method"] == "tinsmith_load"
                return web.json_response({"results": [{"problem": None, "max_rank": MAX_RANK}]})
            case "/v1/completions" if body["model"] in self.adapters:
                self.requests.append(body)
                return await self._stream(request, body) if body.get("stream") else self._score(body)
            case "/health" | "/reset_prefix_cache":
                pass
            case _:
                return refusal(404, "Not Found")
        return web.Response()

    def _score(self, body):
        pairs = zip(body["prompt"], body["prompt"][1:], strict=False)
        rows = [{token: {"logprob": logprobs_after(last, table=self.table)[token]}} for last, token in pairs]
        return web.json_response({"choices": [{"prompt_logprobs": [None, *rows]}]})

    async def _stream(self, request, body):
        response = web.StreamResponse()
        await response.prepare(request)
        generator, token = np.random.default_rng(body["seed"]), body["prompt"][-1]
        adapter = self.adapters[body["model"]]
        self.generating += 1
        try:
            for count in range(min(body["max_tokens"], self.cap)):
                await (self.before_token(count) if self.before_token else asyncio.sleep(0))
                token, logprobs = self._draw(body, token, adapter + self.weights, generator)
                top = {f"token_id:{each}": logprobs[each] for each in np.argsort(-logprobs)[: body["logprobs"]]}
                found = {"tokens": [f"token_id:{token}"], "token_logprobs": [logprobs[token]], "top_logprobs": [top]}
                await response.write(f"data: {json.dumps({'choices': [{'index': 0, 'logprobs': found}]})}\n\n".encode())
                if token in body["stop_token_ids"]:
                    break
        finally:
            self.generating -= 1
        await response.write(b"data: [DONE]\n\n")
        return response

    def _draw(self, body, last, tensors, generator):
        raw, tempered = (logprobs_after(last, tensors, each, self.table) for each in (1.0, body["temperature"]))
        top_k = body["top_k"] if body["temperature"] else 0
        cut = np.where(tempered >= np.sort(tempered)[-top_k], tempered, -9999.0)
        token = int(np.argmax(cut + generator.gumbel(size=VOCAB) * bool(body["temperature"])))
        processed = cut - np.logaddexp.reduce(cut)
        return token, {"extended": tempered, "raw": raw, "processed": processed, "logits": raw + 7}[self.mode]
