// The steps of mtmd's speech pipelines, which run the model themselves, and the template that prepares their text.
#include <optional>

#include "chat.h"
#include "cpu_lease.h"
#include "mapped_weights.h"
#include "module.h"
#include "mtmd-helper.h"

namespace {

// Spells out numbers, or turns words into phonemes with the dictionaries in the model's file.
class SpeechTemplate {
  public:
    // The model's chat template is not needed, and might not parse.
    SpeechTemplate(Address model, Address projector)
        : projector_(borrow<mtmd_context>(projector)), templates_(common_chat_templates_init(borrow<llama_model>(model), "chatml")) {}

    std::string apply(const std::string &text, const std::string &language, const std::string &voice) const {
        return common_chat_get_tts_prompt(templates_.get(), text, language, voice, [this](const std::string &word) {
            std::string phonemes(16 * (word.size() + 1), '\0');
            phonemes.resize(std::max(0, mtmd_gen_audio_g2p(projector_, word.c_str(), phonemes.data(), phonemes.size())));
            return phonemes;
        });
    }

  private:
    const mtmd_context *projector_;
    common_chat_templates_ptr templates_;
};

// Each step gives the engine's status, or nothing if the model's file has lost its pages.
class SpeechSteps {
  public:
    using Status = std::optional<int>;

    SpeechSteps(Address context, Address pipeline)
        : context_(borrow<llama_context>(context)), pipeline_(borrow<mtmd_helper_gen_audio>(pipeline)) {}

    Status begin(Address input) {
        has_ended = false;
        return guarded([&] { return mtmd_helper_gen_audio_set_input(pipeline_, borrow<mtmd_helper_gen_audio_inp>(input)); });
    }

    Status read(int tokens) {
        return guarded([&] {
            const int left = mtmd_helper_gen_audio_step_prompt(pipeline_, tokens);
            state_ = left ? nullptr : llama_get_embeddings_ith(context_, -1);
            return left;
        });
    }

    Status frame(llama_token token) {
        return guarded([&] {
            const float *next = nullptr;
            const int status = mtmd_helper_gen_audio_step_gen(pipeline_, token, state_, &next, &has_ended);
            state_ = next;
            has_ended |= !next;
            return status;
        });
    }

    Status flush() {
        return guarded([&] { return mtmd_helper_gen_audio_flush(pipeline_); });
    }

    // Then `samples` has those that are new.
    Status collect() {
        size_ = 0;
        return guarded([&] {
            int32_t rate;
            return mtmd_helper_gen_audio_get_output(pipeline_, &rate, &data_, &size_, nullptr);
        });
    }

    py::bytes samples() const { return {size_ ? data_ : "", size_}; }

    bool has_ended = false;

  private:
    template <class Step>
    Status guarded(Step step) const {
        const CpuLease lease(context_);
        const LostPages lost(llama_get_model(context_));
        const int status = step();
        return lost.were_read() ? Status() : status;
    }

    llama_context *context_;
    mtmd_helper_gen_audio *pipeline_;
    const float *state_ = nullptr;
    const char *data_ = nullptr;
    size_t size_ = 0;
};

}  // namespace

void bind_speech(py::module_ &module) {
    py::class_<SpeechTemplate>(module, "SpeechTemplate", py::module_local())
        .def(py::init([](Address model, Address projector) {
            py::gil_scoped_release release;
            return SpeechTemplate(model, projector);
        }))
        .def("apply", &SpeechTemplate::apply, WithoutGil());
    py::class_<SpeechSteps>(module, "SpeechSteps", py::module_local())
        .def(py::init<Address, Address>())
        .def("begin", &SpeechSteps::begin, WithoutGil())
        .def("read", &SpeechSteps::read, WithoutGil())
        .def("frame", &SpeechSteps::frame, WithoutGil())
        .def("flush", &SpeechSteps::flush, WithoutGil())
        .def("collect", &SpeechSteps::collect, WithoutGil())
        .def("samples", &SpeechSteps::samples)
        .def_readonly("has_ended", &SpeechSteps::has_ended);
}
