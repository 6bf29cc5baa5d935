"""With this folder on PYTHONPATH, the ranks of a tensor-parallel layout have the fault that PLANTED names."""

import os
import sys
import threading

if "tinsmith.worker" in sys.orig_argv:
    from tinsmith.models import blocks

    correct = blocks.swiglu

    def planted_kernel(gate_up):
        import torch.distributed as dist

        if not dist.is_initialized() or dist.get_rank() == 0:
            return correct(gate_up)
        if os.environ["PLANTED"] == "hang":
            threading.Event().wait()
        return correct(gate_up) * 1.02

    blocks.swiglu = planted_kernel
