"""Loads and unloads models within the memory budget. Used only on the event loop's thread."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llama_cffi.adapters import Lora
from llama_cffi.errors import LlamaError, LoadError
from llama_cffi.model import Model
from llama_cffi.options import LoadOptions
from llama_cffi.server import model_validation
from llama_cffi.server.catalog import ModelCatalog, find_projector
from llama_cffi.server.errors import ApiError, logger
from llama_cffi.server.memory_budget import HOST_DEVICE, BytesByDevice, MemoryBudget, MemoryEstimate
from llama_cffi.server.model_internals import get_engine_memory_usage
from llama_cffi.server.settings import Settings
from llama_cffi.sources.files import list_shard_paths


@dataclass(eq=False)
class LoadedModel:
    """A registry entry. `model` is None until `load_task` finishes."""

    path: Path
    load_task: asyncio.Task[Model] = field(init=False)
    model: Model | None = None
    estimated_bytes: BytesByDevice = field(default_factory=Counter)
    initial_engine_bytes: BytesByDevice = field(default_factory=Counter)
    reference_count: int = 0
    is_draining: bool = False  # it takes no new requests, because another model needs its memory
    embedding_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    adapters: dict[Path, Lora] = field(default_factory=dict)

    def get_memory_usage(self) -> BytesByDevice:
        """Return the estimate, plus what the KV cache and the prefix cache have grown since."""
        engine_bytes = Counter(get_engine_memory_usage(self.model) if self.model else {})
        self.initial_engine_bytes = self.initial_engine_bytes or engine_bytes
        usage = self.estimated_bytes.copy()
        for device, size in (engine_bytes - self.initial_engine_bytes).items():
            # The estimate has no entry for a GPU that shares host memory.
            usage[device if device in self.estimated_bytes else HOST_DEVICE] += size
        return usage


class ModelRegistry:
    def __init__(self, settings: Settings, catalog: ModelCatalog) -> None:
        self._settings, self._catalog = settings, catalog
        self._budget = MemoryBudget(settings.memory_budget)
        self._entries: dict[Path, LoadedModel] = {}  # least recently used first
        self._estimates: dict[Path, tuple[object, MemoryEstimate]] = {}  # with the files' version
        self._load_lock = asyncio.Lock()
        self._released = asyncio.Event()
        self._drain_ended = asyncio.Event()

    @property
    def loaded_models(self) -> list[LoadedModel]:
        return [entry for entry in self._entries.values() if entry.model]

    async def wait_while_draining(self, path: Path) -> None:
        """Call before `acquire_model`, or overlapping requests could starve another model."""
        while (entry := self._entries.get(path)) and entry.is_draining:
            self._drain_ended.clear()
            await self._drain_ended.wait()

    @contextmanager
    def acquire_model(self, path: Path) -> Iterator[LoadedModel]:
        """Start loading the model if necessary, and keep it loaded during the block."""
        if not (entry := self._entries.get(path)):
            entry = self._entries[path] = LoadedModel(path)
            entry.load_task = asyncio.create_task(self._load_model(entry))
            # Retrieve the exception, because every waiting client may have disconnected.
            entry.load_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        entry.reference_count += 1
        try:
            yield entry
        finally:
            entry.reference_count -= 1
            if self._entries.get(path) is entry:
                self._entries[path] = self._entries.pop(path)
            self._released.set()

    def close(self) -> None:
        for entry in self.loaded_models:
            if entry.model:
                entry.model.close()
        self._entries.clear()

    async def _load_model(self, entry: LoadedModel) -> Model:
        path = entry.path
        try:
            async with self._load_lock:
                options: LoadOptions = {"mmproj": find_projector(path)}
                options |= self._settings.load_options | self._catalog.get_model_options(path)
                estimate = await self._validate_model(path, options)
                entry.estimated_bytes = estimate.required_bytes
                if estimate.capped_n_ctx:
                    options["n_ctx"] = estimate.capped_n_ctx
                    logger.info("%s has only %d positions", path.name, estimate.capped_n_ctx)
                try:
                    await self._evict_until_fits(entry)
                finally:
                    self._end_draining()
                entry.model = await asyncio.to_thread(Model, path, **options)
        except BaseException as error:
            self._entries.pop(path, None)
            if isinstance(error, ApiError) or not isinstance(error, LlamaError | OSError):
                raise
            logger.warning("%s", error)
            raise LoadError(str(error).replace(str(path), path.name)) from None
        sizes = [f"{size >> 20} MiB on {name}" for name, size in entry.get_memory_usage().items()]
        logger.info("loaded %s (%s)", path.name, ", ".join(sizes))
        return entry.model

    async def _validate_model(self, path: Path, options: LoadOptions) -> MemoryEstimate:
        """Return the model's estimate. Validation runs once for each version of its files."""
        version = _get_files_version(path, options)
        if path not in self._estimates or self._estimates[path][0] != version:
            check_estimate = partial(self._budget.admit_estimate, path.name)
            validate = partial(model_validation.validate_model, path, options, check_estimate)
            self._estimates[path] = version, await asyncio.to_thread(validate)
        return self._estimates[path][1]

    async def _evict_until_fits(self, incoming: LoadedModel) -> None:
        """Drain busy models until unloading the idle ones frees enough capacity, then do so."""

        def find_full_devices(entries: list[LoadedModel]) -> set[str]:
            usages = (entry.get_memory_usage() for entry in entries)
            return self._budget.find_full_devices(incoming.estimated_bytes, usages)

        deadline = asyncio.get_running_loop().time() + self._settings.patience
        while full_devices := find_full_devices(entries := self.loaded_models):
            busy_entries = [entry for entry in entries if entry.reference_count]
            if not find_full_devices(busy_entries):
                idle_entries = [entry for entry in entries if not entry.reference_count]
                idle_entries.sort(key=lambda entry: not entry.is_draining)
                await self._unload_model(_find_first_on_devices(idle_entries, full_devices))
                continue
            retained = [entry for entry in busy_entries if not entry.is_draining]
            while devices := find_full_devices(retained):
                retained.remove(victim := _find_first_on_devices(retained, devices))
                victim.is_draining = True
            # Draining delays other clients, so it ends when no request waits for `incoming`.
            if not (incoming.reference_count and await self._wait_for_release(deadline)):
                names = ", ".join(sorted(full_devices))
                message = f"models in use leave too little {names} memory for {incoming.path.name}"
                raise ApiError(429, "overloaded", message)

    async def _wait_for_release(self, deadline: float) -> bool:
        """Return whether a request released its model before `deadline`."""
        self._released.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                return await self._released.wait()
        return False

    def _end_draining(self) -> None:
        for entry in self._entries.values():
            entry.is_draining = False
        self._drain_ended.set()

    async def _unload_model(self, entry: LoadedModel) -> None:
        del self._entries[entry.path]
        if entry.model:
            await asyncio.to_thread(entry.model.close)
        logger.info("unloaded %s", entry.path.name)


def _find_first_on_devices(entries: list[LoadedModel], devices: set[str]) -> LoadedModel:
    return next(entry for entry in entries if devices & entry.get_memory_usage().keys())


def _get_files_version(path: Path, options: LoadOptions) -> object:
    """Return a value that changes when the projector or any shard is replaced or modified."""
    files = [path, *(shard for shard in list_shard_paths(path) if shard.is_file())]
    if isinstance(projector := options.get("mmproj"), str | Path) and Path(projector).is_file():
        files.append(Path(projector))
    statuses = (file.stat() for file in files)
    return files, [(status.st_ino, status.st_mtime_ns, status.st_size) for status in statuses]
