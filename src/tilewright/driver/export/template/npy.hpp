// Reads and writes NumPy's .npy files as DLPack tensors. Errors are exceptions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "tilewright.h"

namespace npy {

struct Array {
    DLDataType dtype;
    std::vector<int64_t> shape;
    std::vector<char> data;

    DLTensor tensor() { return {data.data(), {kDLCPU, 0}, int32_t(shape.size()), dtype, shape.data(), nullptr, 0}; }
};

inline const std::string MAGIC = "\x93NUMPY";
inline const std::string KINDS = "iuf??cb";  // NumPy's letter for each of DLPack's first codes

// The text that follows a key in the header, which is a Python dict.
inline std::string field(const std::string &header, const std::string &key) {
    size_t at = header.find_first_not_of(" :'\"", std::min(header.find(key), header.size()) + key.size());
    if (at == std::string::npos) throw std::runtime_error("its header has no " + key);
    return header.substr(at);
}

inline void make_row_major(Array &array, size_t width) {
    std::vector<char> rows(array.data.size());
    for (size_t n = 0; n < rows.size() / width; n++) {
        size_t to = 0, rest = n;
        for (int64_t size : array.shape) to = to * size + rest % size, rest /= size;
        std::memcpy(&rows[to * width], &array.data[n * width], width);
    }
    array.data.swap(rows);
}

// A type that NumPy lacks, such as bfloat16, is saved as plain bytes. Those are taken to be `opaque`, if they fit it.
inline Array parse(const std::string &bytes, DLDataType opaque) {
    if (bytes.size() < 12 || bytes.compare(0, MAGIC.size(), MAGIC)) throw std::runtime_error("it is not a .npy file");
    size_t start = bytes[6] == 1 ? 10 : 12, length = 0;
    for (size_t at = start; at > 8; at--) length = length << 8 | uint8_t(bytes[at - 1]);
    if (length > bytes.size() - start) throw std::runtime_error("it is cut short");
    std::string header = bytes.substr(start, length), type = field(header, "descr");

    char order = 0, kind = 0;
    size_t width = 0;
    std::istringstream(type) >> order >> kind >> width;
    Array array{{uint8_t(KINDS.find(kind)), uint8_t(8 * width), 1}, {}, {bytes.begin() + start + length, bytes.end()}};
    if ((kind == 'V' || (kind == 'f' && width == 1)) && 8 * width == opaque.bits) array.dtype = opaque;
    else if (kind == '?' || KINDS.find(kind) == std::string::npos || width < 1 || width > 16)
        throw std::runtime_error("it does not hold numbers of a type that the model takes");

    std::string sizes = field(header, "shape");
    std::replace_if(sizes.begin(), sizes.end(), [](char c) { return c == '(' || c == ',' || c == 'L'; }, ' ');
    std::istringstream listed(sizes);
    double expected = double(width);
    for (int64_t size; listed >> size && size >= 0; expected *= double(size)) array.shape.push_back(size);
    if (expected != double(array.data.size())) throw std::runtime_error("its data does not fit its shape");

    for (auto at = array.data.begin(); order == '>' && at != array.data.end(); at += width)
        std::reverse(at, at + width);
    if (field(header, "fortran_order")[0] == 'T') make_row_major(array, width);
    return array;
}

inline Array read(const std::string &path, DLDataType opaque) {
    std::ifstream file(path, std::ios::binary);
    std::ostringstream bytes;
    try {
        if (!file) throw std::runtime_error("it cannot be opened");
        bytes << file.rdbuf();
        return parse(bytes.str(), opaque);
    } catch (const std::exception &error) {
        throw std::runtime_error("cannot read " + path + ": " + error.what());
    }
}

inline void write(const std::string &path, const DLTensor &tensor) {
    size_t code = tensor.dtype.code, bytes = tensor.dtype.bits / 8;
    char kind = code < KINDS.size() && KINDS[code] != '?' ? KINDS[code] : 'V';
    std::string header = "{'descr': '<" + (kind + std::to_string(bytes)) + "', 'fortran_order': False, 'shape': (";
    for (int axis = 0; axis < tensor.ndim; bytes *= tensor.shape[axis++])
        header += std::to_string(tensor.shape[axis]) + ",";
    header += ")}";
    header += std::string(63 - (10 + header.size()) % 64, ' ') + "\n";
    std::ofstream file(path, std::ios::binary);
    file << MAGIC << '\1' << '\0' << char(header.size() & 255) << char(header.size() >> 8) << header;
    if (!file.write(static_cast<const char *>(tensor.data), bytes).flush())
        throw std::runtime_error("cannot write " + path);
}

}  // namespace npy
