/* A JSON interface to llama.cpp's common/chat.h. Each call returns a JSON object, which is valid
   until this thread's next call and has the key "error" if the call failed. */
typedef struct shim_chat_template shim_chat_template;
typedef struct shim_chat_parser shim_chat_parser;

const char *shim_chat_compile(const char *request, shim_chat_template **compiled);
void shim_chat_free_template(shim_chat_template *compiled);

/* Also creates the parser for the model's output, unless `parser` is NULL. */
const char *shim_chat_render(const shim_chat_template *compiled, const char *request,
                             shim_chat_parser **parser);
void shim_chat_free_parser(shim_chat_parser *parser);
/* `tokens` has an entry for each byte: the token that starts there, or -1 within a token. */
const char *shim_chat_parse(const shim_chat_parser *parser, const char *text, const int32_t *tokens,
                            size_t size, bool partial);
