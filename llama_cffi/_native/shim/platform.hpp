// Functions whose implementation differs between Linux, macOS and Windows. They throw on failure.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>

namespace shim {

// Returns the unused bytes of this thread's stack, or 0 if unknown.
size_t get_free_stack_bytes();

// Runs `function`, which must not throw, on a new thread and waits for it. The `size` bytes of
// stack are reserved address space; only the pages that are touched use memory.
void run_on_new_stack(size_t size, std::function<void()> function);

// Reads up to `count` bytes at `offset`. Returns the number of bytes read, or 0 on failure.
using reader = std::function<size_t(void *output, uint64_t offset, size_t count)>;

// Returns a FILE of `size` bytes. Without custom streams, as on Windows, it is a temporary copy.
FILE *open_stream(reader read, uint64_t size);

} // namespace shim
