#include <algorithm>
#include <cstring>
#include <future>
#include <string>
#include <vector>

#include "guard.hpp"
#include "platform.hpp"

extern "C" {
#include "tokenizer.h"
}

namespace {

// std::regex recurses once for each character of a match, and a match can be the whole text.
constexpr size_t BASE_STACK = 256 << 10, STACK_PER_BYTE = 4 << 10;

// Copies the result of `make` to `output`, with the return convention of tokenizer.h.
template <typename Item, typename Make> int64_t copy_result(Item *output, int64_t capacity, Make make) {
    return shim::guarded<int64_t>(SHIM_TOKENIZER_FAILED, [&] {
        const auto items = make();
        const int64_t size = items.size();
        if (size > capacity) {
            return -size;
        }
        std::copy(items.begin(), items.end(), output);
        return size;
    });
}

void append_piece(std::string &text, const llama_vocab *vocab, llama_token token, bool strip, bool special) {
    char buffer[128];
    const int32_t size = llama_token_to_piece(vocab, token, buffer, sizeof buffer, strip, special);
    if (size >= 0) {
        text.append(buffer, size);
        return;
    }
    const size_t end = text.size();
    text.resize(end - size);
    llama_token_to_piece(vocab, token, &text[end], -size, strip, special);
}

bool is_special(const llama_vocab *vocab, llama_token token) {
    return llama_vocab_get_attr(vocab, token) &
           (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN);
}

std::vector<llama_token> filter_tokens(const llama_vocab *vocab, bool (*predicate)(const llama_vocab *, llama_token)) {
    std::vector<llama_token> matches;
    for (llama_token token = 0, end = llama_vocab_n_tokens(vocab); token < end; token++) {
        if (predicate(vocab, token)) {
            matches.push_back(token);
        }
    }
    return matches;
}

} // namespace

int32_t shim_tokenize(const llama_vocab *vocab, const char *text, int32_t length, llama_token *tokens,
                      int32_t capacity, bool add_special, bool parse_special) {
    return shim::guarded<int32_t>(SHIM_TOKENIZER_FAILED, [&] {
        auto tokenize = [&] {
            return llama_tokenize(vocab, text, length, tokens, capacity, add_special, parse_special);
        };
        const bool uses_regex = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_BPE;
        const size_t stack_bytes = BASE_STACK + STACK_PER_BYTE * length;
        if (!uses_regex || shim::get_free_stack_bytes() > stack_bytes) {
            return tokenize();
        }
        std::packaged_task<int32_t()> task([&] {
            shim::call_scope scope;
            return tokenize();
        });
        shim::run_on_new_stack(stack_bytes, std::ref(task));
        return task.get_future().get();
    });
}

int64_t shim_join_pieces(const llama_vocab *vocab, const llama_token *tokens, int64_t count, char *text,
                         int64_t capacity, bool special, bool strip_first, bool strip_after_special) {
    return copy_result(text, capacity, [&] {
        std::string joined;
        bool strip = strip_first;
        for (int64_t index = 0; index < count; index++) {
            const bool is_marker = (strip || strip_after_special) && is_special(vocab, tokens[index]);
            append_piece(joined, vocab, tokens[index], strip && !is_marker, special);
            strip = is_marker && strip_after_special;
        }
        return joined;
    });
}

int64_t shim_list_pieces(const llama_vocab *vocab, char separator, char *text, int64_t capacity) {
    return copy_result(text, capacity, [&] {
        std::string pieces;
        for (llama_token token = 0, end = llama_vocab_n_tokens(vocab); token < end; token++) {
            if (llama_vocab_get_attr(vocab, token) & LLAMA_TOKEN_ATTR_UNUSED) {
                pieces += llama_vocab_get_text(vocab, token); // its piece is empty, but merges can produce it
            }
            append_piece(pieces, vocab, token, false, true);
            pieces += separator;
        }
        return pieces;
    });
}

int64_t shim_special_tokens(const llama_vocab *vocab, llama_token *tokens, int64_t capacity) {
    return copy_result(tokens, capacity, [&] {
        auto matches = filter_tokens(vocab, is_special);
        // The same unstable sort as llama.cpp's, so that ties are ordered identically.
        std::sort(matches.begin(), matches.end(), [&](llama_token a, llama_token b) {
            return strlen(llama_vocab_get_text(vocab, a)) > strlen(llama_vocab_get_text(vocab, b));
        });
        return matches;
    });
}

int64_t shim_end_tokens(const llama_vocab *vocab, llama_token *tokens, int64_t capacity) {
    return copy_result(tokens, capacity, [&] { return filter_tokens(vocab, llama_vocab_is_eog); });
}
