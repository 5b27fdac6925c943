"""A tqdm progress bar that changes no process-wide state."""

from tqdm import tqdm

from llama_cffi.platforms.locks import InterruptSafeLock


class ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Otherwise tqdm starts a thread that runs until exit.


# Creating the default lock sets the start method of multiprocessing, so that the application's
# `set_start_method` raises. It also starts a resource tracker process.
ProgressBar.set_lock(InterruptSafeLock())
