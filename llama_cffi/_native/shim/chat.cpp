#include <string>

#include "guard.hpp"

#pragma GCC diagnostic ignored "-Wunused-function"
#include "chat-peg-parser.h" // includes common/chat.h, which the shim's chat.h shadows
#include "json-schema-to-grammar.h"
#include "log.h"

extern "C" {
#include "chat.h"
}

using json = common_json;

struct shim_chat_template {
    common_chat_templates_ptr templates;
};

struct shim_chat_parser {
    common_chat_parser_params params;
};

// Returns the JSON result of `call`, or {"error": message} if it throws.
template <typename Call> static const char *call_to_json(Call call) {
    // libllama-common's logger starts a thread and prints on the first message above its threshold.
    static const bool silenced = (common_log_set_verbosity_thold(-1), true);
    (void)silenced;
    static thread_local std::string text;
    try {
        shim::call_scope scope;
        text = call().dump_safe();
    } catch (const std::exception &error) {
        text = json{{"error", error.what()}}.dump_safe();
    }
    return text.c_str();
}

const char *shim_chat_compile(const char *request, shim_chat_template **compiled) {
    return call_to_json([&] {
        const json fields = json::parse(request);
        const std::string source = fields.at("source");
        // Parse first, since common_chat_templates_init discards the message of a syntax error.
        jinja::parse_from_tokens(jinja::lexer().tokenize(source));
        auto templates = common_chat_templates_init(nullptr, source, fields.at("bos"), fields.at("eos"));
        common_peg_tokens specials;
        for (const auto &special : fields.at("specials")) {
            const std::string text = special.at("text");
            const llama_token token = special.at("token").get<int>();
            const auto attributes = llama_token_attr(special.at("attributes").get<int>());
            specials.ids.emplace(text, token);
            specials.tokens.emplace(token, common_peg_token{text, attributes});
        }
        common_chat_templates_set_specials(templates.get(), std::move(specials));
        json capabilities = common_chat_templates_get_caps(templates.get());
        *compiled = new shim_chat_template{std::move(templates)};
        return capabilities;
    });
}

static common_chat_templates_inputs parse_template_inputs(const json &fields) {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(fields.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(fields.at("tools"));
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(fields.at("tool_choice"));
    inputs.parallel_tool_calls = fields.at("parallel_tool_calls").get<bool>();
    inputs.enable_thinking = fields.at("enable_thinking").get<bool>();
    inputs.add_generation_prompt = fields.value("add_generation_prompt", true);
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    if (fields.value("continue_final_message", false)) {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_CONTENT;
    }
    for (const auto &[name, value] : fields.at("arguments").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

// Returns the grammar of `parser` with every free-text content rule replaced by the empty string.
static std::string build_grammar_without_content(common_peg_arena parser) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        const auto *tagged = std::get_if<common_peg_tag_parser>(&parser.get(id));
        if (tagged && tagged->tag == common_chat_peg_builder::CONTENT) {
            parser.get(id) = common_peg_literal_parser{""};
        }
    }
    return build_grammar([&](const common_grammar_builder &builder) { parser.build_grammar(builder); });
}

const char *shim_chat_render(const shim_chat_template *compiled, const char *request, shim_chat_parser **parser) {
    return call_to_json([&] {
        const json fields = json::parse(request);
        auto chat_params = common_chat_templates_apply(compiled->templates.get(), parse_template_inputs(fields));
        json parts = json::array(), triggers = json::array();
        for (const auto &part : chat_params.prompt.parts) {
            parts.push_back(json{{"text", part.text}, {"is_input", part.is_input}});
        }
        for (const auto &trigger : chat_params.grammar_triggers) {
            const bool is_word = trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD;
            triggers.push_back(json(is_word ? regex_escape(trigger.value) : trigger.value));
        }
        const bool calls_only = fields.value("calls_only", false);
        json rendered{
            {"parts", parts},
            {"generation_prompt", chat_params.generation_prompt},
            {"grammar", calls_only ? build_grammar_without_content(chat_params.parser) : chat_params.grammar},
            {"triggers", chat_params.grammar_lazy && !calls_only ? triggers : json::array()},
            {"reasoning_start", chat_params.thinking_start_tag},
            {"reasoning_ends", chat_params.thinking_end_tags},
            {"stops", chat_params.additional_stops},
        };
        if (parser) {
            *parser = new shim_chat_parser;
            (*parser)->params.format = chat_params.format;
            (*parser)->params.parser = std::move(chat_params.parser);
        }
        return rendered;
    });
}

void shim_chat_free_template(shim_chat_template *compiled) { delete compiled; }

void shim_chat_free_parser(shim_chat_parser *parser) { delete parser; }

const char *shim_chat_parse(const shim_chat_parser *parser, const char *text, const int32_t *tokens,
                            size_t size, bool partial) {
    return call_to_json([&] {
        common_chat_input input;
        input.text.assign(text, size);
        input.tokens.assign(tokens, tokens + size);
        const auto message = common_chat_parse(input, partial, parser->params);
        json calls = json::array();
        for (const auto &call : message.tool_calls) {
            calls.push_back(json{{"name", call.name}, {"arguments", call.arguments}, {"id", call.id}});
        }
        return json{{"reasoning", message.reasoning_content}, {"content", message.content}, {"calls", calls}};
    });
}
