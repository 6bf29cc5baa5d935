"""`stock_model.py MODEL FOLDER OUTPUT`: convert a tiny Qwen3, and save the logits that a stock GPTModel gets from it.

It runs as if Triton were not installed.
"""

# ruff: noqa: E402

import sys
from pathlib import Path

sys.modules["triton"] = None

import torch

from tinsmith.backends.base import Ranks
from tinsmith.backends.distributed import start_process_group
from tinsmith.cli import convert
from tinsmith.families import read_description
from tinsmith.protocol.settings import BackendConfig

model, folder, output = sys.argv[1:]
convert.command(model, Path(folder))

from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec

from tinsmith.backends.megatron import layout

arch = read_description(Path(model))
config = layout.transformer_config(arch, BackendConfig(), torch.float32)
start_process_group(Ranks(), torch.device("cpu"))
layout.start_groups(config, torch.device("cpu"))
spec = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
if arch.mixtures:
    is_sparse = [int(layer.mlp in arch.mixtures) for layer in arch.layers]
    config.moe_layer_freq = 1 if all(is_sparse) else is_sparse
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
rope = dict(position_embedding_type="rope", rotary_base=arch.layers[0].mixer.rope.theta)
stock = GPTModel(config, spec, arch.vocab_size, 64, share_embeddings_and_output_weights=arch.tied_embeddings, **rope)
stock.load_state_dict(dist_checkpointing.load(stock.sharded_state_dict(), folder))
future = torch.ones(1, 1, 20, 20, dtype=torch.bool).triu(1)
torch.save(stock(torch.arange(20)[None], None, future).detach(), output)
