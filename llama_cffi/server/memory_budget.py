"""The memory that loaded models may use, on the host and on each GPU."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from llama_cffi.errors import LoadError
from llama_cffi.platforms.machine import read_memory_quotas

HOST_DEVICE = "CPU"
_HOST_FRACTION = 0.75
_GPU_FRACTION = 0.9  # the driver's own allocations are not in any estimate

type BytesByDevice = Counter[str]


@dataclass(frozen=True)
class MemoryEstimate:
    required_bytes: BytesByDevice
    gpu_free_bytes: dict[str, int]  # when it was made, for the GPUs that report their size
    capped_n_ctx: int | None = None  # the model's maximum, if the n_ctx option exceeds it


class MemoryBudget:
    """`host_limit_bytes` is a hard limit. A model that exceeds only a default limit runs alone."""

    def __init__(self, host_limit_bytes: int | None) -> None:
        self._host_limit_bytes = host_limit_bytes
        host_bytes = min([int(psutil.virtual_memory().total), *read_memory_quotas()])
        self._limits = {HOST_DEVICE: host_limit_bytes or int(host_bytes * _HOST_FRACTION)}

    def admit_estimate(self, model_name: str, estimate: MemoryEstimate) -> None:
        """Set the limits of newly seen GPUs. Raise LoadError if the hard limit is exceeded."""
        # The first estimate for a GPU precedes our first load on it, so only the memory of other
        # processes is missing from its free bytes.
        for device, free_bytes in estimate.gpu_free_bytes.items():
            self._limits.setdefault(device, int(free_bytes * _GPU_FRACTION))
        host_bytes, limit = estimate.required_bytes[HOST_DEVICE], self._host_limit_bytes
        if limit is not None and host_bytes > limit:
            raise LoadError(
                f"{model_name} needs {host_bytes >> 20} MiB of host memory, "
                f"but memory_budget is {limit >> 20} MiB"
            )

    def find_full_devices(
        self, required_bytes: BytesByDevice, loaded_usages: Iterable[BytesByDevice]
    ) -> set[str]:
        """Return the devices on which `required_bytes` does not fit beside the loaded models."""
        used_bytes = sum(loaded_usages, Counter[str]())
        return {
            device
            for device in required_bytes.keys() & used_bytes.keys() & self._limits.keys()
            if used_bytes[device] + required_bytes[device] > self._limits[device]
        }
