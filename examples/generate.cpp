// Generates the likeliest tokens from an exported decoder, which keeps its cache as state.
//
//     tilewright export model.onnx -o out --name decoder --state 'past_key_values.*=present.*' && make -C out
//     c++ -O2 -I out/include examples/generate.cpp out/libdecoder.a -pthread -o generate
//     ./generate out/decoder.weights COUNT TOKEN ...
//
// The model takes the new tokens, and perhaps a mask of all the tokens so far. It gives float32 logits.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "decoder.h"

static tw_error error;

static void check(tw_status status) {
    if (status == TW_SUCCESS) return;
    std::fprintf(stderr, "%s\n", error.message);
    std::exit(1);
}

static int64_t likeliest_after_last(const DLTensor &logits) {
    int64_t count = 1, vocabulary = logits.shape[logits.ndim - 1];
    for (int axis = 0; axis < logits.ndim; axis++) count *= logits.shape[axis];
    const float *last = static_cast<const float *>(logits.data) + count - vocabulary;
    return std::max_element(last, last + vocabulary) - last;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        std::fprintf(stderr, "usage: generate WEIGHTS COUNT TOKEN ...\n");
        return 2;
    }
    decoder_handle *model;
    decoder_state *state;
    check(decoder_create(argv[1], nullptr, &model, &error));
    check(decoder_state_create(&state, &error));

    std::vector<int64_t> tokens, mask;
    for (int n = 3; n < argc; n++) tokens.push_back(std::atoll(argv[n]));
    for (int left = std::atoi(argv[2]); left > 0; left--) {
        mask.resize(mask.size() + tokens.size(), 1);
        int64_t tokens_shape[] = {1, int64_t(tokens.size())}, mask_shape[] = {1, int64_t(mask.size())};
        DLTensor inputs[] = {
            {tokens.data(), {kDLCPU, 0}, 2, {kDLInt, 64, 1}, tokens_shape, nullptr, 0},
            {mask.data(), {kDLCPU, 0}, 2, {kDLInt, 64, 1}, mask_shape, nullptr, 0},
        };
        size_t input_count = decoder_signature()->input_count == 1 ? 1 : 2;
        DLManagedTensor *logits;
        check(decoder_run_with_state(model, state, inputs, input_count, &logits, 1, &error));
        tokens = {likeliest_after_last(logits->dl_tensor)};
        logits->deleter(logits);
        std::printf("%lld\n", static_cast<long long>(tokens[0]));
    }
    decoder_state_destroy(state);
    decoder_destroy(model);
}
