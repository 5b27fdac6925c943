#include "gguf.h"
#include "guard.hpp"
#include "platform.hpp"

extern "C" {
#include "stream.h"
}

FILE *shim_open_stream(gguf_reader_callback_t read, uint64_t size) {
    auto reader = [read](void *output, uint64_t offset, size_t count) { return read(nullptr, output, offset, count); };
    return shim::guarded<FILE *>(nullptr, [&] { return shim::open_stream(reader, size); });
}

void shim_close_stream(FILE *stream) { fclose(stream); }
