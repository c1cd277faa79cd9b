// Upstream's chat templates.
#include "chat.h"

#include "module.h"

namespace {

class Template {
  public:
    // Given a model, upstream would cut BOS and EOS out of the text that the template writes.
    Template(Address vocab, const std::string &source, const std::string &bos, const std::string &eos)
        : templates_(common_chat_templates_init(nullptr, source, bos, eos)) {
        common_chat_templates_set_specials(templates_.get(), common_peg_tokens(borrow<llama_vocab>(vocab)));
    }

    std::string render(const std::string &messages) const {
        common_chat_templates_inputs inputs;
        inputs.messages = common_chat_msgs_parse_oaicompat(common_json::parse(messages));
        return common_chat_templates_apply(templates_.get(), inputs).prompt.str();
    }

  private:
    common_chat_templates_ptr templates_;
};

}  // namespace

void bind_chat(py::module_ &module) {
    py::class_<Template>(module, "Template", py::module_local())
        .def(py::init([](Address vocab, const std::string &source, const std::string &bos, const std::string &eos) {
            py::gil_scoped_release release;
            return Template(vocab, source, bos, eos);
        }))
        .def("render", &Template::render, WithoutGil());
}
