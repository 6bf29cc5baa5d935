"""The part that runs inside SGLang, in an environment that need not have Tinsmith.

`python -m tinsmith_sglang FLAGS` is SGLang's server with this module's sampler and the settings that Tinsmith needs.
"""

import importlib.metadata
import os
import sys
from typing import Any

import torch

MODEL_NAME = "tinsmith_sglang-1"
"""Tells Tinsmith that this module is there, and in which version."""
SERIES = "1.0."
"""How the versions of SGLang begin whose sampler this module knows."""
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1"}
"""Without it, SGLang may find its address by connecting a socket to a public DNS server."""


def apply_cuts(probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """`probs` [rows, vocabulary] with zeros for the tokens that are cut. Top-p is a share of what top-k leaves.

    Tokens that tie with the last one kept are kept too, except that a greedy row keeps only the first.
    """
    ordered = probs.sort(dim=1, descending=True).values
    last_of_top_k = top_k.long().clamp(max=probs.shape[1]) - 1
    least_by_top_k = ordered.gather(1, last_of_top_k[:, None])

    mass = ordered.where(ordered >= least_by_top_k, 0).cumsum(dim=1)
    last_of_top_p = (mass < top_p[:, None] * mass[:, -1:]).sum(dim=1, keepdim=True)
    least = ordered.gather(1, last_of_top_p).where(top_p[:, None] < 1, least_by_top_k)

    columns = torch.arange(probs.shape[1], device=probs.device)
    is_likeliest = columns == probs.argmax(dim=1, keepdim=True)
    is_kept = torch.where(top_k[:, None] == 1, is_likeliest, probs >= least)
    return probs.where(is_kept, 0)


def run_scheduler(*arguments: Any, **options: Any) -> None:
    """One of SGLang's scheduler processes, with a sampler that gives the options Tinsmith's meaning."""
    from sglang.srt.layers import sampler
    from sglang.srt.managers.scheduler import run_scheduler_process

    class Sampler(sampler.Sampler):
        def forward(self, output: Any, *arguments: Any, **options: Any) -> Any:
            """SGLang would report the logarithms of its probabilities, which underflow at low temperatures."""
            if options.get("logprob_logits") is None:
                options["logprob_logits"] = output.next_token_logits.clone()
            return super().forward(output, *arguments, **options)

        def _sample_from_probs(self, probs: torch.Tensor, info: Any, positions: torch.Tensor, uncut: bool) -> Any:
            """Rows stay in the vocabulary's order, so a seed draws the same whether or not another row is cut."""
            if info.facts.need_min_p:  # Another client's request.
                return super()._sample_from_probs(probs, info, positions, uncut)
            if not uncut:
                probs = apply_cuts(probs, info.top_ks, info.top_ps)
            return super()._sample_from_probs(probs, info, positions, True)

    # On some devices SGLang overrules --sampling-backend, so this takes the place of whichever it chooses.
    for backend in sampler.BUILT_IN_SAMPLING_BACKENDS:
        sampler.register_sampler_backend(backend, Sampler)
    run_scheduler_process(*arguments, **options)


def main() -> None:
    version = importlib.metadata.version("sglang")
    if not version.startswith(SERIES):
        sys.exit(f"error: Tinsmith's extension works with SGLang {SERIES}x, and this is SGLang {version}.")
    for name, value in LOOPBACK.items():
        os.environ.setdefault(name, value)
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    dtype = "bfloat16" if torch.accelerator.is_available() else "float32"
    # These go before the user's flags, because a flag that is given again wins.
    flags = [
        *("--served-model-name", MODEL_NAME),
        *("--dtype", dtype),
        *("--lora-target-modules", "all"),
        *("--grammar-backend", "none"),
        *("--log-level-http", "warning"),
        "--enable-lora",
        "--incremental-streaming-output",
        "--skip-tokenizer-init",
        "--sleep-on-idle",
    ]
    if os.environ.get("SGLANG_API_KEY"):  # On the command line, every user of the machine could read it.
        flags.append(f"--api-key={os.environ['SGLANG_API_KEY']}")
    load_plugins()
    settings = prepare_server_args([*flags, *sys.argv[1:]])
    try:
        settings.resolve_once()
        launch_server(settings, run_scheduler_process_func=run_scheduler)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
