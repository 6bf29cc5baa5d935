"""Released names of the JAX and Megatron backends that Tinsmith no longer uses still do their job."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.backends.jax.test_packing import BLOCK, ROW_LENGTHS, SLOTS, numbered_segments
from tests.support.reference import load_model
from tinsmith.backends.jax.packing import Limits
from tinsmith.families import read_description
from tinsmith.retired import jax_backend

MEGATRON_PASS = """
import sys
from pathlib import Path
import numpy as np
from tinsmith.backends.base import Ranks
from tinsmith.backends.megatron import build
from tinsmith.protocol.settings import WorkerSettings
from tests.support.tenants import add_tenant

folder = Path(sys.argv[1])
trainer = build(WorkerSettings(str(folder), "megatron"), folder, Ranks()).trainer
from tinsmith.backends.megatron.batches import Piece
from tinsmith.backends.megatron.memory import plan_budget
from tinsmith.backends.megatron.pipeline import Pass

segments = [add_tenant(trainer, folder, rank, [5, rank])[2] for rank in (2, 3)]
budget = plan_budget(trainer._stage, 64, 1)
budget.require_full_model()
assert budget.micro_batch_tokens(0) == 64
pieces = [Piece(segment, np.zeros(segment.examples.targets.shape, np.float32)) for segment in segments]
Pass(trainer._stage, trainer._tenants, trainer._base, None, False, budget.logit_rows).run([[one] for one in pieces])
for piece, expected in zip(pieces, trainer.run(segments, False), strict=True):
    np.testing.assert_allclose(piece.scores, expected, atol=1e-4)
"""


def test_jax_packing_lays_every_token_down_once():
    layout = SimpleNamespace(rows=2, sizes=SimpleNamespace(block=BLOCK, row_lengths=ROW_LENGTHS))
    segments = numbered_segments([("a", [3, 20, 30]), ("b", [5])])
    tokens = []
    positions = []
    for length, pieces in jax_backend.plan(layout, segments, Limits(32, None, 2)):
        parts = [piece.cut_from(segments) for piece in pieces]
        batch = jax_backend.assemble(layout, parts, pieces, SLOTS, length, 1)
        tokens += batch.tokens[batch.tokens > 0].tolist()
        positions += batch.positions[batch.tokens > 0].tolist()
    assert tokens == list(range(1, 59))
    assert positions == [*range(3), *range(20), *range(30), *range(5)]


def test_the_halves_of_a_jax_layer_equal_a_layer_of_transformers(base_folder):
    model = load_model(base_folder)
    with torch.no_grad():
        before, after, _ = model(torch.arange(6)[None], output_hidden_states=True).hidden_states
    layer = {name: tensor.numpy() for name, tensor in model.model.layers[0].state_dict().items()}
    layout = SimpleNamespace(arch=read_description(base_folder), kv_heads=4)
    decoder = jax_backend.Decoder.at(layout, np.arange(6)[None], None)
    heads_first = [torch.tensor(np.array(x)).transpose(1, 2) for x in decoder.before_attention(layer, before.numpy())]
    attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    np.testing.assert_allclose(decoder.after_attention(layer, before.numpy(), attended.numpy()), after, atol=1e-4)


@pytest.mark.slow
def test_a_megatron_pass_scores_its_pieces(base_folder, pytestconfig):
    subprocess.run([sys.executable, "-c", MEGATRON_PASS, base_folder], cwd=pytestconfig.rootpath, check=True)
