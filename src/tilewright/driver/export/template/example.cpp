// Runs @NAME@ on .npy files, writes its results as output_0.npy, output_1.npy, ..., and times it.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "@NAME@.h"
#include "npy.hpp"

namespace {

const char *const USAGE =
    "usage: example [--weights FILE] [--threads N] [--cores 2,3] [--openmp] [--seconds S] INPUT.npy ...\n"
    "--seconds is how long to time the model for, and 0 skips that";
const double NOISY_SPREAD = 1.3;

struct Arguments {
    std::string weights;
    std::vector<std::string> inputs;
    std::vector<int> cores;
    int threads = 0;
    bool openmp = false;
    double seconds = 0.5;
};

template <typename Number> Number number(const std::string &text) {
    std::istringstream stream(text);
    Number value;
    if (!(stream >> value) || !stream.eof()) throw std::runtime_error("'" + text + "' is not a number\n" + USAGE);
    return value;
}

Arguments parse(int argc, char **argv) {
    Arguments arguments;
#ifdef WEIGHTS_FOLDER
    arguments.weights = WEIGHTS_FOLDER "/@NAME@.weights";
#else
    arguments.weights = std::filesystem::path(argv[0]).replace_filename("@NAME@.weights").string();
#endif
    for (int n = 1; n < argc; n++) {
        std::string word = argv[n];
        if (word.rfind("--", 0)) arguments.inputs.push_back(word);
        else if (word == "--openmp") arguments.openmp = true;
        else if (++n == argc) throw std::runtime_error(USAGE);
        else if (word == "--weights") arguments.weights = argv[n];
        else if (word == "--threads") arguments.threads = number<int>(argv[n]);
        else if (word == "--seconds") arguments.seconds = number<double>(argv[n]);
        else if (word != "--cores") throw std::runtime_error(USAGE);
        else
            for (std::istringstream list(argv[n]); getline(list, word, ',');)
                arguments.cores.push_back(number<int>(word));
    }
    return arguments;
}

struct Release {
    void operator()(@NAME@_handle *model) const { @NAME@_destroy(model); }
    void operator()(@NAME@_state *state) const { @NAME@_state_destroy(state); }
    void operator()(DLManagedTensor *tensor) const { tensor->deleter(tensor); }
};
using Model = std::unique_ptr<@NAME@_handle, Release>;
using State = std::unique_ptr<@NAME@_state, Release>;
using Output = std::unique_ptr<DLManagedTensor, Release>;

Model create(const Arguments &arguments) {
    tw_options options = {};
    options.threads = arguments.threads;
    options.cores = arguments.cores.empty() ? nullptr : arguments.cores.data();
    options.core_count = int(arguments.cores.size());
    options.threading = arguments.openmp ? TW_OPENMP : TW_THREAD_POOL;
    @NAME@_handle *model;
    tw_error error;
    if (@NAME@_create(arguments.weights.c_str(), &options, &model, &error)) throw std::runtime_error(error.message);
    return Model(model);
}

State new_state() {
    @NAME@_state *state;
    tw_error error;
    if (@NAME@_state_create(&state, &error)) throw std::runtime_error(error.message);
    return State(state);
}

// Each run here starts afresh. To carry a model's state on, pass the same one to every call.
std::vector<Output> run(const Model &model, const std::vector<DLTensor> &inputs) {
    std::vector<DLManagedTensor *> outputs(@NAME@_signature()->output_count);
    tw_error error;
    State state = new_state();
    if (@NAME@_run_with_state(model.get(), state.get(), inputs.data(), inputs.size(), outputs.data(), outputs.size(),
                              &error))
        throw std::runtime_error(error.message);
    return {outputs.begin(), outputs.end()};
}

// The delta time, (T(2N) - T(N)) / N, leaves out any fixed cost of timing.
void benchmark(const Model &model, const std::vector<DLTensor> &inputs, double seconds) {
    auto timed = [&](size_t count) {
        auto start = std::chrono::steady_clock::now();
        while (count--) run(model, inputs);
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
    std::vector<double> times;
    for (double total = 0; times.size() < 5 || total < 0.7 * seconds; total += times.back()) times.push_back(timed(1));
    std::sort(times.begin(), times.end());
    auto percentile = [&](double share) { return 1e3 * times[size_t(share * double(times.size() - 1) + 0.5)]; };
    size_t count = std::max<size_t>(times.size() / 7, 1);
    double twice = timed(2 * count), once = timed(count), spread = percentile(0.9) / percentile(0.1);
    std::printf("median %.4f ms, p10 %.4f ms, p90 %.4f ms, delta %.4f ms\n", percentile(0.5), percentile(0.1),
                percentile(0.9), 1e3 * (twice - once) / double(count));
    std::fflush(stdout);  // so that in a pipe too the warning follows the times
    if (spread > NOISY_SPREAD)
        std::fprintf(stderr, "warning: the machine is too noisy for these times: p90 is %.2f times p10\n", spread);
}

}  // namespace

int main(int argc, char **argv) try {
    Arguments arguments = parse(argc, argv);
    const tw_signature *signature = @NAME@_signature();
    if (arguments.inputs.size() != signature->input_count) {
        std::string names;
        for (size_t n = 0; n < signature->input_count; n++) names += std::string(" ") + signature->inputs[n].name;
        throw std::runtime_error("give one file for each input, in order:" + names + "\n" + USAGE);
    }
    std::vector<npy::Array> arrays;
    for (const std::string &path : arguments.inputs)
        arrays.push_back(npy::read(path, signature->inputs[arrays.size()].dtype));
    std::vector<DLTensor> inputs;
    for (npy::Array &array : arrays) inputs.push_back(array.tensor());

    Model model = create(arguments);
    std::vector<Output> outputs = run(model, inputs);
    for (size_t n = 0; n < outputs.size(); n++)
        npy::write("output_" + std::to_string(n) + ".npy", outputs[n]->dl_tensor);
    if (arguments.seconds > 0) benchmark(model, inputs, arguments.seconds);
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
