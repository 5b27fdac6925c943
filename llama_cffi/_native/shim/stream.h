// Returns a FILE of `size` bytes backed by `read`, which may return a short count, or 0 on failure.
FILE *shim_open_stream(gguf_reader_callback_t read, uint64_t size);
void shim_close_stream(FILE *stream);
