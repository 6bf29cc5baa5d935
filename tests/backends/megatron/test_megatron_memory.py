import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import tiny_model
from tinsmith.backends.megatron import import_megatron
from tinsmith.backends.memory import MemoryPlan
from tinsmith.errors import UserError

pytestmark = pytest.mark.slow
GIB = 2**30


def test_a_full_model_takes_memory_from_the_activations_until_there_is_too_little():
    import_megatron()
    from tinsmith.backends.megatron.memory import claimed_bytes, require_room_for_full_model

    plan = MemoryPlan(8192, 4096, logit_rows=1, adapter_bytes=2 * GIB, cache_bytes=0, token_bytes=GIB // 1024)
    require_room_for_full_model(plan, int(9.75 * GIB))
    # At 9 GiB, the room of 1024 tokens is left, and the plan gives each token of a full model a quarter more.
    assert [plan.max_tokens(claimed_bytes(plan, size * GIB)) for size in (0, 2, 5, 9)] == [4096, 4096, 4096, 819]
    with pytest.raises(UserError, match=r"needs 10.2 GiB on each device, and 10 GiB are left .* raise tensor"):
        require_room_for_full_model(plan, 10 * GIB)


def test_a_datum_too_long_for_the_activations_is_recomputed_and_takes_the_kv_cache():
    script = Path(__file__).with_name("tight_memory.py")
    output = subprocess.check_output([sys.executable, script, tiny_model("qwen3"), "20", "21", "20"], text=True)
    assert list(map(json.loads, output.splitlines())) == [[0, None], [1, "full"], [0, None]]
