#include "platform.hpp"

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

// Stacks

static uintptr_t find_stack_bottom() {
#if defined(_WIN32)
    ULONG_PTR bottom, top;
    GetCurrentThreadStackLimits(&bottom, &top);
    return bottom;
#elif defined(__APPLE__)
    return uintptr_t(pthread_get_stackaddr_np(pthread_self())) - pthread_get_stacksize_np(pthread_self());
#else
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) {
        return UINTPTR_MAX;
    }
    void *bottom;
    size_t size;
    pthread_attr_getstack(&attributes, &bottom, &size);
    pthread_attr_destroy(&attributes);
    return uintptr_t(bottom);
#endif
}

size_t shim::get_free_stack_bytes() {
    static thread_local const uintptr_t bottom = find_stack_bottom();
    const char local = 0;
    const uintptr_t current = uintptr_t(&local);
    return current > bottom ? current - bottom : 0;
}

template <typename Result> static Result run_thread(void *function) {
    (*static_cast<std::function<void()> *>(function))();
    return {};
}

void shim::run_on_new_stack(size_t size, std::function<void()> function) {
    constexpr size_t ALIGNMENT = 64 << 10; // a multiple of the page size on every platform
    size = (size / ALIGNMENT + 1) * ALIGNMENT;
#ifdef _WIN32
    const HANDLE thread =
        CreateThread(nullptr, size, run_thread<DWORD>, &function, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
    const bool started = thread != nullptr;
    if (started) {
        WaitForSingleObject(thread, INFINITE);
        CloseHandle(thread);
    }
#else
    void *stack = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) {
        throw std::runtime_error("cannot reserve address space for a thread stack");
    }
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    const bool started = pthread_attr_setstack(&attributes, stack, size) == 0 &&
                         pthread_create(&thread, &attributes, run_thread<void *>, &function) == 0;
    if (started) {
        pthread_join(thread, nullptr);
    }
    pthread_attr_destroy(&attributes);
    munmap(stack, size);
#endif
    if (!started) {
        throw std::runtime_error("cannot start a thread");
    }
}

// Streams

#if defined(__linux__) || defined(__APPLE__)

namespace {

struct stream {
    shim::reader read;
    int64_t size;
    int64_t position = 0;
    char buffer[1 << 15]; // a smaller buffer means more callbacks, a larger one more read-ahead
};

template <typename Result, typename Count> Result read_stream(void *cookie, char *output, Count count) {
    auto *self = static_cast<stream *>(cookie);
    if (self->position >= self->size) {
        return 0;
    }
    const size_t bytes_read = self->read(output, self->position, count);
    self->position += bytes_read;
    return bytes_read ? Result(bytes_read) : -1;
}

// Returns the new position, or -1.
off_t seek_stream(void *cookie, off_t offset, int whence) {
    auto *self = static_cast<stream *>(cookie);
    const int64_t base = whence == SEEK_END ? self->size : whence == SEEK_CUR ? self->position : 0;
    return base + offset < 0 ? -1 : self->position = base + offset;
}

int close_stream(void *cookie) {
    delete static_cast<stream *>(cookie);
    return 0;
}

} // namespace

FILE *shim::open_stream(reader read, uint64_t size) {
    std::unique_ptr<stream> self(new stream{std::move(read), int64_t(size), 0, {}});
#ifdef __APPLE__
    FILE *file = funopen(self.get(), read_stream<int, int>, nullptr, seek_stream, close_stream);
#else
    auto seek = [](void *cookie, off_t *offset, int whence) {
        *offset = seek_stream(cookie, *offset, whence);
        return *offset < 0 ? -1 : 0;
    };
    FILE *file = fopencookie(self.get(), "rb", {read_stream<ssize_t, size_t>, nullptr, seek, close_stream});
#endif
    if (!file) {
        throw std::runtime_error("cannot open a stream");
    }
    setvbuf(file, self.release()->buffer, _IOFBF, sizeof(stream::buffer));
    return file;
}

#else

FILE *shim::open_stream(reader read, uint64_t size) {
    std::unique_ptr<FILE, int (*)(FILE *)> copy(tmpfile(), fclose);
    std::vector<char> block(1 << 20);
    bool written = copy != nullptr;
    for (uint64_t offset = 0; written && offset < size;) {
        const size_t bytes_read = read(block.data(), offset, size_t(std::min<uint64_t>(block.size(), size - offset)));
        if (!bytes_read) {
            throw std::runtime_error("the input ended before its declared size");
        }
        written = fwrite(block.data(), 1, bytes_read, copy.get()) == bytes_read;
        offset += bytes_read;
    }
    if (!written || fflush(copy.get()) != 0) {
        throw std::runtime_error("cannot copy the input to a temporary file; pass a path");
    }
    rewind(copy.get());
    return copy.release();
}

#endif
