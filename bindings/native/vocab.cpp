// Passes over a whole vocabulary.
#include "common.h"
#include "module.h"

namespace {

std::vector<llama_token> tokens_with(Address address, int attributes) {
    const auto *vocab = borrow<llama_vocab>(address);
    std::vector<llama_token> tokens;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
        if (llama_vocab_get_attr(vocab, token) & attributes) tokens.push_back(token);
    }
    return tokens;
}

std::vector<llama_token> end_tokens(Address address) {
    const auto *vocab = borrow<llama_vocab>(address);
    std::vector<llama_token> tokens;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
        if (llama_vocab_is_eog(vocab, token)) tokens.push_back(token);
    }
    return tokens;
}

// Every token's text as the file spells it, each followed by a NUL.
py::bytes token_texts(Address address) {
    const auto *vocab = borrow<llama_vocab>(address);
    std::string texts;
    {
        py::gil_scoped_release release;
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
            texts.append(llama_vocab_get_text(vocab, token)).push_back('\0');
        }
    }
    return texts;
}

// Every token's bytes, with control tokens spelled out.
py::list pieces(Address address) {
    const auto *vocab = borrow<llama_vocab>(address);
    py::list pieces;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
        pieces.append(py::bytes(common_token_to_piece(vocab, token, true)));
    }
    return pieces;
}

}  // namespace

void bind_vocab(py::module_ &module) {
    module.def("tokens_with", tokens_with, WithoutGil());
    module.def("end_tokens", end_tokens, WithoutGil());
    module.def("pieces", pieces);
    module.def("token_texts", token_texts);
}
