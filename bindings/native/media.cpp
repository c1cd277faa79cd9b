// What mtmd offers only to C++, or only through callbacks.
#include <cstring>

#include "module.h"
#include "mtmd-helper.h"
#include "mtmd.h"

namespace {

// The bytes on each device, and the most tokens of an image that must be read at once. It swaps mtmd's
// logger for a while, and so keeps the GIL: two at a time could lose the logger for good.
std::pair<std::map<std::string, size_t>, int> projector_needs(const std::string &path, Address params) {
    const mtmd_memory_usage usage = mtmd_get_memory_usage(path.c_str(), *borrow<mtmd_context_params>(params));
    std::map<std::string, size_t> bytes;
    for (const auto &[device, size] : usage.backend_mem_usage) {
        const bool is_host = !device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
        bytes[is_host ? "CPU" : ggml_backend_dev_name(device)] += size;
    }
    return {bytes, usage.use_non_causal ? usage.image_max_tokens : 0};
}

struct Frames {
    mtmd_helper_video_stream_info info;
    const py::function &get;
    int next = 0;
    std::exception_ptr raised;

    static void *open(void *self, const char *, const unsigned char *, size_t, mtmd_helper_video_stream_info *info) {
        *info = static_cast<Frames *>(self)->info;
        return self;
    }

    static bool read(void *state, unsigned char *pixels, uint32_t width, uint32_t height) {
        auto &self = *static_cast<Frames *>(state);
        if (self.next >= self.info.n_frames || self.raised) return false;
        const int index = self.next++;
        if (!pixels) return true;
        const py::gil_scoped_acquire gil;
        try {
            const py::bytes frame = self.get(index, width, height);
            const std::string_view data = frame;
            std::memcpy(pixels, data.data(), std::min(data.size(), size_t(3) * width * height));
        } catch (...) {
            self.raised = std::current_exception();
        }
        return !self.raised;
    }
};

// As mtmd_tokenize, with the model's own choice of frames and timestamps.
// `get(index, width, height)` gives the bytes of a frame.
int split_video(Address address, Address chunks, std::tuple<int, uint32_t, uint32_t> shape, float fps, float most_fps, const py::function &get) {
    auto *projector = borrow<mtmd_context>(address);
    const auto [count, height, width] = shape;
    Frames frames{{width, height, fps, count, count / fps}, get};
    const mtmd_helper_video_decoder decoder{Frames::open, nullptr, Frames::read, nullptr, [](void *) {}, &frames};
    mtmd_helper_init_opt options = mtmd_helper_init_opt_default();
    options.video_params.decoder = &decoder;
    options.video_params.fps_target = std::min(fps, most_fps);
    options.video_params.no_soundtrack = true;
    int status = 1;
    {
        const py::gil_scoped_release no_gil;
        const unsigned char no_known_format[16] = {};  // which is what leads to the decoder
        const auto opened = mtmd_helper_bitmap_init_from_buf(projector, no_known_format, sizeof no_known_format, false, options);
        const mtmd_helper::video_ptr video(opened.video_ctx);
        const mtmd::bitmap_ptr owner(opened.bitmap);
        const char *marker = mtmd_get_marker(projector);
        const mtmd_input_text text{marker, std::strlen(marker), false, true};
        if (const mtmd_bitmap *bitmap = owner.get()) status = mtmd_tokenize(projector, borrow<mtmd_input_chunks>(chunks), &text, &bitmap, 1);
    }
    if (frames.raised) std::rethrow_exception(frames.raised);
    return status;
}

}  // namespace

void bind_media(py::module_ &module) {
    module.def("projector_needs", projector_needs);
    module.def("split_video", split_video);
}
