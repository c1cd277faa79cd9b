// Upstream's chat templates, and the parsers that it derives from them.
#include "chat.h"

#include "module.h"
#include "peg.h"
#include "sampling.h"

namespace {

// To the parser, a token runs on until the next byte that has an id. This one is no token's.
constexpr llama_token kText = INT32_MAX;

// Upstream's own way gives up on tokenizers that put a space after each special token.
void mark_special_tokens(common_chat_input &input, const llama_vocab *vocab) {
    size_t offset = 0;
    for (llama_token token : common_tokenize(vocab, input.text, false, true)) {
        if (!(llama_vocab_get_attr(vocab, token) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED))) continue;
        const std::string piece = common_token_to_piece(vocab, token, true);
        if ((offset = input.text.find(piece, offset)) == std::string::npos) return;
        input.tokens[offset] = token;
        offset += piece.size();
        if (offset < input.size()) input.tokens[offset] = kText;
    }
}

// A rendered request. Parsing keeps no state, so it can be repeated and shared between threads.
struct Rendering {
    common_chat_params params;
    common_chat_parser_params parser;
    std::set<llama_token> visible_tokens;
    std::vector<llama_token> trigger_tokens;
    std::vector<std::string> trigger_patterns;

    Rendering(common_chat_params applied, const llama_vocab *vocab) : params(std::move(applied)), parser(params) {
        parser.parser = std::move(params.parser);
        mark_special_tokens(parser.generation_prompt, vocab);
        common_params_sampling sampling;
        common_sampling_add_preserved_tokens(sampling, vocab, params.preserved_tokens);
        visible_tokens = sampling.preserved_tokens;
        if (!params.grammar_lazy) return;
        common_sampling_add_grammar_triggers(sampling, vocab, params.grammar_triggers);
        for (const auto &trigger : sampling.grammar_triggers) {
            switch (trigger.type) {
                case COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN: trigger_tokens.push_back(trigger.token); break;
                case COMMON_GRAMMAR_TRIGGER_TYPE_WORD: trigger_patterns.push_back(regex_escape(trigger.value)); break;
                case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN: trigger_patterns.push_back(trigger.value); break;
                case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL: trigger_patterns.push_back("^" + trigger.value + "$"); break;
            }
        }
    }

    std::vector<std::pair<std::string, bool>> parts() const {
        std::vector<std::pair<std::string, bool>> parts;
        for (const auto &part : params.prompt.parts) parts.emplace_back(part.text, part.is_input);
        return parts;
    }

    // `ids` has an entry for each byte.
    auto parse(const std::string &output, const py::buffer &ids, bool partial) const {
        common_chat_input input(output);
        std::copy_n(static_cast<const llama_token *>(ids.request().ptr), output.size(), input.tokens.begin());
        py::gil_scoped_release release;
        common_chat_msg message = common_chat_parse(input, partial, parser);
        std::vector<std::tuple<std::string, std::string, std::string>> calls;
        for (auto &call : message.tool_calls) calls.emplace_back(call.id, call.name, call.arguments);
        return std::make_tuple(std::move(message.content), std::move(message.reasoning_content), std::move(calls));
    }
};

class Template {
  public:
    // Given a model, upstream would cut BOS and EOS out of the text that the template writes.
    Template(Address vocab, const std::string &source, const std::string &bos, const std::string &eos)
        : vocab_(borrow<llama_vocab>(vocab)), templates_(common_chat_templates_init(nullptr, source, bos, eos)) {
        common_chat_templates_set_specials(templates_.get(), common_peg_tokens(vocab_));
    }

    std::string abilities() const { return common_chat_templates_get_caps(templates_.get()).dump(); }

    Rendering apply(const std::string &messages, const std::string &tools, const std::string &tool_choice, bool parallel,
                    bool thinking, bool continues, bool jinja, std::map<std::string, std::string> variables) const {
        common_chat_templates_inputs inputs;
        inputs.messages = common_chat_msgs_parse_oaicompat(common_json::parse(messages));
        inputs.tools = common_chat_tools_parse_oaicompat(common_json::parse(tools));
        inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(tool_choice);
        inputs.parallel_tool_calls = parallel;
        inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
        inputs.enable_thinking = thinking;
        inputs.continue_final_message = continues ? COMMON_CHAT_CONTINUATION_AUTO : COMMON_CHAT_CONTINUATION_NONE;
        inputs.add_generation_prompt = !continues;
        inputs.use_jinja = jinja;
        inputs.chat_template_kwargs = std::move(variables);
        return {common_chat_templates_apply(templates_.get(), inputs), vocab_};
    }

  private:
    const llama_vocab *vocab_;
    common_chat_templates_ptr templates_;
};

template <auto member>
auto param(const Rendering &rendering) {
    return rendering.params.*member;
}

}  // namespace

void bind_chat(py::module_ &module) {
    py::class_<Rendering>(module, "Rendering", py::module_local())
        .def_property_readonly("parts", &Rendering::parts)
        .def_property_readonly("generation_prompt", param<&common_chat_params::generation_prompt>)
        .def_property_readonly("grammar", param<&common_chat_params::grammar>)
        .def_property_readonly("stops", param<&common_chat_params::additional_stops>)
        .def_property_readonly("markup", param<&common_chat_params::preserved_tokens>)
        .def_property_readonly("reasoning_start", param<&common_chat_params::thinking_start_tag>)
        .def_property_readonly("reasoning_ends", param<&common_chat_params::thinking_end_tags>)
        .def_readonly("visible_tokens", &Rendering::visible_tokens)
        .def_readonly("trigger_tokens", &Rendering::trigger_tokens)
        .def_readonly("trigger_patterns", &Rendering::trigger_patterns)
        .def("parser_nodes", [](const Rendering &rendering) { return peg_nodes(rendering.parser.parser); })
        .def("parse", &Rendering::parse);
    py::class_<Template>(module, "Template", py::module_local())
        .def(py::init([](Address vocab, const std::string &source, const std::string &bos, const std::string &eos) {
            py::gil_scoped_release release;
            return Template(vocab, source, bos, eos);
        }))
        .def("abilities", &Template::abilities)
        .def("apply", &Template::apply, WithoutGil());
}
