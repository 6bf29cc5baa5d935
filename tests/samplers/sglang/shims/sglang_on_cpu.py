"""Lets SGLang's wheel, which is built for GPUs, run on any CPU. For tests only.

`scripts/test sglang` has every Python of SGLang's environment import this module at its start. Nothing here replaces
a model, an adapter's product, the scheduler or the HTTP server.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
import types

STUBBED = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")
"""SGLang imports these, and on a CPU without images calls nothing in them."""


class Placeholder(type):
    """Any name of a stubbed module. It may stand in an annotation or be derived from, and fails if it is called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments, **options):
        raise NotImplementedError(f"{cls.__name__} is only a stub.")


class Stub(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder(f"{self.__name__}.{name}", (), {})


def without_pinning(make):
    @functools.wraps(make)
    def make_unpinned(*arguments, pin_memory=False, **options):
        return make(*arguments, **options)

    return make_unpinned


def patch_torch(torch):
    """Memory cannot be pinned without a GPU. And a seeded draw needs the one kernel that has no plain-torch twin."""
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, without_pinning(getattr(torch, name)))
    torch.library.define("sgl_kernel::murmur_hash32_cpu", "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
    torch.library.impl("sgl_kernel::murmur_hash32_cpu", "cpu", hash_draws)


def hash_draws(seeds, positions, columns):
    """32 bits for each row and column. As in SGLang's kernel, they depend only on seed, position and column."""
    import numpy as np
    import torch

    def mix(state):  # SplitMix64
        state = state + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        return state ^ (state >> 31)

    rows = mix(mix(seeds.numpy().astype(np.uint64)) ^ positions.numpy().astype(np.uint64))
    cells = mix(rows[:, None] ^ columns.numpy().astype(np.uint64))
    return torch.from_numpy((cells >> 32).astype(np.uint32))


def hide_torchvision(import_utils):
    """transformers would take the stub for the real package."""
    import_utils.is_torchvision_available = lambda: False
    import_utils.is_torchvision_v2_available = lambda: False


AFTER_IMPORT = {"torch": patch_torch, "transformers.utils.import_utils": hide_torchvision}


class Shims(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the stubs, and patches the modules of `AFTER_IMPORT` when they are first imported."""

    def find_spec(self, name, path, target=None):
        if any(name == stubbed or name.startswith(f"{stubbed}.") for stubbed in STUBBED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name not in AFTER_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_patch(module):
            run(module)
            AFTER_IMPORT[name](module)

        spec.loader.exec_module = run_and_patch
        return spec

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Shims())
