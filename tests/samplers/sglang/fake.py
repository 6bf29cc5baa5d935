"""A small HTTP server that answers as SGLang does, with those of its habits that the dialect has to allow for."""

import asyncio
import json

import numpy as np
from aiohttp import web

from tests.samplers.remote.fake import MAX_RANK, MAX_TOKENS, FakeServer, logprobs_after, read_tensors
from tests.support.models import VOCAB
from tinsmith.samplers.sglang.dialect import EXTENDED_MODEL

ADMIN_KEY = "admin"
BASE_PATH = "/no/such/base"
STOCK = dict(served_model_name="base", incremental_streaming_output=False)
SETTINGS = dict(
    version="1.0.1",
    model_path=BASE_PATH,
    served_model_name=EXTENDED_MODEL,
    incremental_streaming_output=True,
    max_req_len=MAX_TOKENS,
    max_req_input_len=MAX_TOKENS - 6,
    max_lora_rank=MAX_RANK,
    lora_backend="csgmv",
    prefill_max_requests=None,
    enable_mixed_chunk=False,
)


def entry(logprobs, token):
    return [logprobs[token], int(token), None]


def likeliest(logprobs, count):
    return [entry(logprobs, token) for token in np.argsort(-logprobs)[:count]]


class FakeSglang(FakeServer):
    """`settings` change its /server_info. Without `tempered`, its logprobs come before the temperature."""

    def __init__(self, tempered=True, **settings):
        self.settings = SETTINGS | settings
        self.tempered = tempered
        self.end_tokens = set()
        self.abort_once = None
        """After how many tokens the next reply is aborted, and with which status."""
        super().__init__()

    def forget(self):
        super().forget()
        self.model_path = BASE_PATH
        self.ever_loaded = {}

    def revive(self, name):
        """What a request does to the adapter that it names, even after that was unloaded."""
        self.adapters[name] = self.ever_loaded[name]

    async def _route(self, request):
        body = await request.json() if request.method == "POST" else None
        needs_key = request.method == "POST" and request.path != "/generate"
        if needs_key and request.headers.get("Authorization") != f"Bearer {ADMIN_KEY}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        match request.path:
            case "/server_info":
                return web.json_response(self.settings)
            case "/model_info":
                return web.json_response({"model_path": self.model_path})
            case "/v1/models":
                base = {"id": self.model_path, "owned_by": "sglang"}
                return web.json_response({"data": [base, *({"id": name, "parent": "base"} for name in self.adapters)]})
            case "/load_lora_adapter":
                self.ever_loaded[body["lora_name"]] = read_tensors(body["lora_path"])
                self.revive(body["lora_name"])
            case "/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/update_weights_from_disk":
                self.model_path = body["model_path"]
                self.weights = read_tensors(self.model_path)
                self.swaps += 1
            case "/generate":
                self.requests.append(body)
                return await self._stream(request, body) if body.get("stream") else self._score(body)
            case "/flush_cache":
                pass
            case _:
                return web.Response(status=404)
        return web.Response()

    def _score(self, body):
        prompt = body["input_ids"][body["logprob_start_len"] :]
        rows = [logprobs_after(last, self.adapters[body["lora_path"]] + self.weights) for last in prompt[:-1]]
        targets = zip(rows, body.get("token_ids_logprob_rows", []), strict=False)
        news = {
            "finish_reason": {"type": "length"},
            "input_token_logprobs": [[None, prompt[0], None], *map(entry, rows, prompt[1:])],
            "input_top_logprobs": [None, *(likeliest(row, body["top_logprobs_num"]) for row in rows)],
            "input_token_ids_logprobs": [None, *([entry(row, token) for token in tokens] for row, tokens in targets)],
        }
        return web.json_response({"meta_info": news})

    async def _stream(self, request, body):
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        if body["lora_path"] in self.ever_loaded:
            self.revive(body["lora_path"])
            self.generating += 1
            try:
                for index in range(body["sampling_params"]["n"]):
                    async for news in self._reply(body, index):
                        await send({"index": index, "meta_info": news})
            finally:
                self.generating -= 1
        else:
            await send({"error": {"code": 400, "message": "Got LoRA adapter that has never been loaded"}})
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _reply(self, body, index):
        options = body["sampling_params"]
        text = list(body["input_ids"])
        entries = []
        tops = []
        finish = None
        while not finish:
            count = len(text) - len(body["input_ids"])
            await (self.before_token(count) if self.before_token else asyncio.sleep(0))
            token, logprobs = self._draw(body, text, index)
            text.append(token)
            if self.settings["incremental_streaming_output"]:
                entries.clear()
                tops.clear()
            entries.append(entry(logprobs, token))
            tops.append(likeliest(logprobs, body["top_logprobs_num"]))
            if not options["ignore_eos"] and token in {*options["stop_token_ids"], *self.end_tokens}:
                finish = {"type": "stop"}
            elif count + 1 == options["max_new_tokens"]:
                finish = {"type": "length"}
            elif self.abort_once and self.abort_once[0] == count + 1:
                finish = {"type": "abort", "status_code": self.abort_once[1], "message": "Out of luck."}
                self.abort_once = None
            yield dict(output_token_logprobs=entries, output_top_logprobs=tops, finish_reason=finish, cached_tokens=1)

    def _draw(self, body, text, index):
        """A top-k of 1 counts as greedy, whose logprobs are the raw model's."""
        options = body["sampling_params"]
        tensors = self.adapters[body["lora_path"]] + self.weights
        raw = logprobs_after(text[-1], tensors)
        if options["temperature"] == 0 or options["top_k"] == 1:
            return int(raw.argmax()), raw
        tempered = logprobs_after(text[-1], tensors, options["temperature"])
        order = np.argsort(-tempered)
        mass_before = np.cumsum(np.exp(tempered[order])) - np.exp(tempered[order])
        kept = order[mass_before <= options["top_p"]][: options["top_k"] % 2**31]
        noise = np.random.default_rng([options["sampling_seed"], index, len(text)]).gumbel(size=VOCAB)
        token = int(kept[np.argmax(tempered[kept] + noise[kept])])
        return token, tempered if self.tempered else raw
