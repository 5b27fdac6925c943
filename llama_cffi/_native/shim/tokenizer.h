// Each call returns the number of items written, the negated required capacity if `capacity` is
// too small, or this value on failure.
#define SHIM_TOKENIZER_FAILED -2147483647

// Calls llama_tokenize on a stack that is large enough for `length` bytes of text.
int32_t shim_tokenize(const struct llama_vocab *vocab, const char *text, int32_t length, llama_token *tokens,
                      int32_t capacity, bool add_special, bool parse_special);

// Concatenates the tokens' pieces, optionally stripping one space at the start and after special tokens.
int64_t shim_join_pieces(const struct llama_vocab *vocab, const llama_token *tokens, int64_t count, char *text,
                         int64_t capacity, bool special, bool strip_first, bool strip_after_special);

// Writes every piece of the vocabulary, each followed by `separator`.
int64_t shim_list_pieces(const struct llama_vocab *vocab, char separator, char *text, int64_t capacity);

// Writes the special tokens in the order in which llama.cpp matches them: longest first.
int64_t shim_special_tokens(const struct llama_vocab *vocab, llama_token *tokens, int64_t capacity);

int64_t shim_end_tokens(const struct llama_vocab *vocab, llama_token *tokens, int64_t capacity);
