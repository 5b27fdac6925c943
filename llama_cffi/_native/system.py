"""Information about this build and the devices that it detects."""

from dataclasses import dataclass

from llama_cffi._native import BUILD, Pointer, ffi, lib
from llama_cffi.platforms.host_memory import get_free_host_memory

_GPU_TYPES = (lib.GGML_BACKEND_DEVICE_TYPE_GPU, lib.GGML_BACKEND_DEVICE_TYPE_IGPU)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class SystemInfo:
    version: str
    commit: str
    backend: str
    cmake_arguments: list[str]
    devices: list[Device]
    features: str  # the CPU and backend features that were compiled in


def system_info() -> SystemInfo:
    """Return the build configuration and the detected devices."""
    return SystemInfo(
        version=_decode_string(lib.llama_version()),
        commit=_decode_string(lib.ggml_commit()),
        backend=BUILD["backend"],
        cmake_arguments=list(BUILD["cmake_arguments"]),
        devices=[describe_device(device) for device in list_local_devices()],
        features=_FEATURES,
    )


def list_default_gpus() -> list[Pointer]:
    """Return llama.cpp's default GPUs: the discrete ones, or the integrated ones without any."""
    discrete, integrated = (
        [device for device in list_local_devices() if lib.ggml_backend_dev_type(device) == gpu_type]
        for gpu_type in _GPU_TYPES
    )
    return discrete or integrated


def get_cpu_device() -> Pointer:
    return lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)


def is_gpu(device: Pointer) -> bool:
    return lib.ggml_backend_dev_type(device) in _GPU_TYPES


def get_device_name(device: Pointer) -> str:
    """Return the name, or for an RPC device its address, since its name depends on load order."""
    registry = lib.ggml_backend_dev_backend_reg(device)
    is_remote = registry and _decode_string(lib.ggml_backend_reg_name(registry)) == "RPC"
    getter = lib.ggml_backend_dev_description if is_remote else lib.ggml_backend_dev_name
    return _decode_string(getter(device))


def get_cpu_function(name: str, signature: str) -> Pointer:
    """Look up a function of the CPU backend, which is not linked if it is a plug-in."""
    return get_backend_function(lib.ggml_backend_dev_backend_reg(get_cpu_device()), name, signature)


def get_backend_function(registry: Pointer, name: str, signature: str) -> Pointer:
    return ffi.cast(signature, lib.ggml_backend_reg_get_proc_address(registry, name.encode()))


def list_local_devices() -> list[Pointer]:
    return [lib.ggml_backend_dev_get(index) for index in range(lib.ggml_backend_dev_count())]


def describe_device(device: Pointer) -> Device:
    memory = ffi.new("size_t[2]")
    lib.ggml_backend_dev_memory(device, memory, memory + 1)
    free, total = memory
    if device == get_cpu_device():  # ggml reports all host memory as free
        free = get_free_host_memory(free)
    description = _decode_string(lib.ggml_backend_dev_description(device))
    return Device(get_device_name(device), description, is_gpu(device), free, total)


def _decode_string(pointer: Pointer) -> str:
    text: bytes = ffi.string(pointer)
    return text.decode(errors="replace").strip(" |")


_FEATURES = _decode_string(lib.llama_print_system_info())  # once, since it is not thread-safe
