"""A worker's part of a device that the workers of several base models use."""

from dataclasses import dataclass

from tinsmith.errors import UserError

GIB = 1 << 30
PROCESS_BYTES = 3 * GIB // 2
"""Left to each worker for what torch's allocator does not hold: its CUDA context, kernels and NCCL's buffers."""
LEAST_WORKING_BYTES = 2 * GIB
"""A plan that leaves a worker less than this beside its weights is refused."""
OWN_DEVICES = "give it `devices` of its own in a --config file"


@dataclass(frozen=True)
class DeviceShare:
    """Each worker gets room for its base model's weights, and a fraction of what all their weights leave.

    The engine knows the models, and the worker the device's size. Since nothing here is measured, a worker gets the
    same limit whichever of the others are up when it starts.
    """

    own_weight_bytes: int
    all_weight_bytes: int
    workers: int
    fraction: float

    def limit(self, device_bytes: int) -> int:
        """The most that this worker may allocate on a device of this size. Raises `UserError` if that is too little."""
        left = device_bytes - self.all_weight_bytes - self.workers * PROCESS_BYTES
        working_bytes = int(left * self.fraction)
        if working_bytes < LEAST_WORKING_BYTES:
            raise UserError(
                f"It shares a GPU of {device_bytes / GIB:.1f} GiB, on which the weights of {self.workers} base models "
                f"take {self.all_weight_bytes / GIB:.1f} GiB. That leaves it {max(0, working_bytes) / GIB:.1f} GiB to "
                f"work in, and it needs {LEAST_WORKING_BYTES / GIB:g}; serve fewer or smaller models, or {OWN_DEVICES}."
            )
        return self.own_weight_bytes + working_bytes
