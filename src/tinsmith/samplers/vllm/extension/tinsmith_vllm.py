"""The part that runs inside vLLM, in an environment that need not have Tinsmith.

`python -m tinsmith_vllm FLAGS` is vLLM's server with this module's `Extension` and the settings that it needs.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

MODEL_NAME = "tinsmith_vllm-1"
"""Tells Tinsmith that this module is there, and in which version."""
ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # For /collective_rpc and /reset_prefix_cache.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
FIRST_WITHOUT_V1_RUNNER = (0, 35)
"""The extension reaches into the V1 model runner, which this version of vLLM has removed."""
LOOPBACK = ("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR")
"""Without the first, vLLM finds its address by connecting a socket to a public DNS server."""


class Extension:
    """Mixed into each of vLLM's workers, and called through /collective_rpc.

    Problems are returned. After an exception in several workers, vLLM pairs each later call with a stale answer.
    """

    model_runner: Any
    vllm_config: Any
    reload_weights: Callable[..., None]
    tinsmith_prepared = False
    tinsmith_changed = False

    def tinsmith_prepare(self) -> dict[str, Any]:
        """Give logprobs Tinsmith's meaning, and undo what an earlier client did to the weights."""
        runner = self.model_runner
        config = self.vllm_config
        if config.speculative_config or not config.lora_config or not hasattr(runner, "_get_prompt_logprobs_dict"):
            return {"problem": "It needs --enable-lora, the V1 model runner, and no speculative decoding."}
        if not self.tinsmith_prepared:
            runner.sampler.topk_topp_sampler.forward = partial(_draw, runner, runner.sampler.topk_topp_sampler.forward)
            runner._bookkeeping_sync = partial(_without_generators, runner, runner._bookkeeping_sync)
            runner._get_prompt_logprobs_dict = partial(_score_prompts, runner, runner._get_prompt_logprobs_dict)
            self.tinsmith_prepared = True
        result = {"max_rank": config.lora_config.max_lora_rank}
        if self.tinsmith_changed:
            result |= self.tinsmith_load("")
        return result

    def tinsmith_load(self, folder: str) -> dict[str, Any]:
        """Replace all the weights, a file at a time. No folder means those that the server started with."""
        self.tinsmith_changed = True
        try:
            weights = None
            if folder:
                weights = _read(sorted(Path(folder).iterdir()))
            self.reload_weights(weights_iterator=weights)
            _refresh_tied_head(self.model_runner.get_model())
        except Exception as error:
            traceback.print_exc()
            return {"problem": f"vLLM could not load the weights: {error!r}."}
        self.tinsmith_changed = bool(folder)
        return {}


def _read(files: list[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    for file in files:
        yield from load_file(file).items()


def _refresh_tied_head(model: Any) -> None:
    """On a CPU the output layer has a packed copy of the embedding, which vLLM's reload leaves as it was."""
    if model.config.tie_word_embeddings:
        head = getattr(model.lm_head, "base_layer", model.lm_head)
        head.quant_method.process_weights_after_loading(head)


@contextlib.contextmanager
def _replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object another attribute within the block. A method of its class is only shadowed."""
    original = getattr(target, name)
    is_own = name in vars(target)
    setattr(target, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(target, name, original)
        else:
            delattr(target, name)


def _option(runner: Any, request_id: str, name: str, default: Any = None) -> Any:
    """What Tinsmith sent for a request in `vllm_xargs`."""
    options = runner.requests[request_id].sampling_params.extra_args or {}
    return options.get(name, default)


def _draw(runner: Any, draw: Callable[..., Any], logits: torch.Tensor, generators: dict[int, Any], *cuts: Any) -> Any:
    """vLLM reports logprobs before both temperature and cuts, or after both. Here, it is between the two.

    It also takes only temperatures from 0.01 to 2, so others come as an option of their own.
    """
    temperatures = [_option(runner, each, "tinsmith_temperature", 1.0) for each in runner.input_batch.req_ids]
    if any(temperature != 1 for temperature in temperatures):
        logits = logits / logits.new_tensor(temperatures)[:, None]
    logprobs = logits.log_softmax(-1)
    # A request that is still in prefill draws nothing, so its generator must not advance.
    drawing = {row: generator for row, generator in generators.items() if not runner.discard_request_mask.np[row]}
    tokens = draw(logits, drawing, *cuts)[0]
    return tokens, logprobs


def _without_generators(runner: Any, keep_books: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """vLLM rewinds the generator of a request that is still in prefill, which crashes on a CPU. `_draw` spares it."""
    with _replaced(runner.input_batch, "generators", {}):
        return keep_books(*arguments, **options)


def _score_prompts(runner: Any, score: Callable[..., Any], hidden: torch.Tensor, scheduled: dict[str, int]) -> Any:
    """One request at a time. vLLM would give a prompt's row i the output-layer adapter of the batch's request i."""
    results: dict[str, Any] = {}
    for request_id in [each for each in runner.num_prompt_logprobs if each in scheduled]:
        request = runner.requests[request_id]
        adapters = runner.lora_manager._adapter_manager
        slot = None
        if request.lora_request:
            slot = adapters.lora_index_to_id.index(request.lora_request.lora_int_id)
        gather = runner.sampler.gather_logprobs
        targets = _option(runner, request_id, "tinsmith_targets")
        if targets:
            rows = torch.tensor(targets).view(len(request.prompt_token_ids) - 1, -1)
            gather = partial(_gather_with_targets, gather, rows[request.num_computed_tokens :])
        lora_kernels = runner.get_model().logits_processor.punica_wrapper
        with (
            _replaced(lora_kernels, "add_lora_logits", partial(_adapt, slot)),
            _replaced(runner.sampler, "gather_logprobs", gather),
        ):
            results |= score(hidden, {request_id: scheduled[request_id]})
    return results


def _adapt(
    slot: int | None, logits: torch.Tensor, hidden: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scale: float
) -> torch.Tensor:
    """Add the output layer's adapter in `slot` to the logits of every row."""
    if slot is not None:
        logits[:, : up.shape[2]] += scale * (hidden @ down[slot, 0].T) @ up[slot, 0].T
    return logits


def _gather_with_targets(
    gather: Callable[..., Any], targets: torch.Tensor, logprobs: torch.Tensor, width: int, actual: torch.Tensor
) -> Any:
    """The targets take the last columns of the top-k."""
    found = gather(logprobs, width, actual)
    targets = targets[: len(logprobs)].to(logprobs.device)
    found.logprob_token_ids[:, -targets.shape[1] :] = targets
    found.logprobs[:, -targets.shape[1] :] = logprobs.gather(1, targets)
    return found


def _require_v1_runner() -> None:
    from vllm.version import __version__, __version_tuple__

    if __version_tuple__[:2] >= FIRST_WITHOUT_V1_RUNNER:
        sys.exit(
            f"error: vLLM {__version__} no longer has the V1 model runner, which Tinsmith's extension needs. "
            "It works with vLLM 0.32: pip install 'vllm>=0.32,<0.33'."
        )


def main() -> None:
    os.environ.update(ENVIRONMENT)
    for name in LOOPBACK:
        os.environ.setdefault(name, "127.0.0.1")
    _require_v1_runner()
    from vllm.entrypoints.launchers.api_server.entry import main as serve
    from vllm.platforms import current_platform

    dtype = "float32" if current_platform.is_cpu() else "bfloat16"
    # These go before the user's flags, because a flag that is given again wins.
    sys.argv[1:1] = [
        *("--worker-extension-cls", "tinsmith_vllm.Extension"),
        *("--served-model-name", MODEL_NAME),
        *("--host", "127.0.0.1"),
        *("--dtype", dtype),
        *("--generation-config", "vllm"),
        *("--max-logprobs", "-1"),
        "--enable-lora",
        "--enable-prompt-tokens-details",
        "--skip-tokenizer-init",
        "--disable-uvicorn-access-log",
    ]
    serve()


if __name__ == "__main__":
    main()
