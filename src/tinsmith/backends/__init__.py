"""Trainers, one package for each backend, which is imported only when selected. The modules beside them are shared."""

from typing import Literal

BackendName = Literal["fsdp", "megatron", "jax"]
"""The packages that `--backend` and the trainer's config accept."""
ONE_PROCESS_PER_HOST = ("jax",)
"""The backends whose process drives all the devices of its host. The others have a process for each device."""
