// cffi catches neither C++ exceptions nor aborts, so every call that can raise either is guarded.
#pragma once

#include <exception>

#include "llama.h"

namespace shim {

// Logs `message` at error level on this thread, where Python reads the cause of a failure.
void log_error(const char *message);

// Returns true after shim_begin_shutdown.
bool is_shutting_down();

// Marks a running call. While an instance exists, a failed assertion on this thread throws
// std::runtime_error. The constructor throws after shim_begin_shutdown.
struct call_scope {
    call_scope();
    ~call_scope();
};

// Returns the result of `call`, or `failure_value` if it throws.
template <typename Result, typename Call> Result guarded(Result failure_value, Call call) {
    try {
        call_scope scope;
        return call();
    } catch (const std::exception &error) {
        log_error(error.what());
        return failure_value;
    }
}

} // namespace shim
