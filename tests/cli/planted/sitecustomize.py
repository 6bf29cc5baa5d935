"""With this folder on PYTHONPATH, the ranks of a tensor-parallel layout have the fault that PLANTED names."""

import os
import sys
import threading


def plant(module, name):
    """Every rank but the first hangs in this kernel, or gets 2% too much from it."""
    correct = getattr(module, name)

    def planted_kernel(*arguments):
        import torch.distributed as dist

        if not dist.is_initialized() or dist.get_rank() == 0:
            return correct(*arguments)
        if os.environ["PLANTED"] == "hang":
            threading.Event().wait()
        return correct(*arguments) * 1.02

    setattr(module, name, planted_kernel)


if "tinsmith.worker" in sys.orig_argv:
    from tinsmith.kernels import attention
    from tinsmith.models import blocks

    if os.environ["PLANTED"] == "tree":
        plant(attention, "tree_attention")
    else:
        plant(blocks, "swiglu")
