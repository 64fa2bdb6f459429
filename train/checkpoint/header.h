// The header of a safetensors file.
//
// The file is 8 bytes that give the header's length, the header, and the tensors' bytes without
// gaps. The header is JSON: {name: {"dtype", "shape", "data_offsets"}}.
#pragma once

#include <vector>

#include "core/foreign.h"
#include "train/checkpoint/files.h"

namespace pullback {

struct StoredTensor {
  std::string name;
  Encoding encoding;
  Shape shape;
  int64_t begin = 0, end = 0;  // byte offsets, counted from the end of the header
};

/// The tensors in the order of their bytes, which are checked to fill the rest of the file exactly.
std::vector<StoredTensor> read_header(const std::string& path, const File& file);

/// The header with its length in front, for tensors whose bytes will follow in this order.
std::string write_header(const std::vector<StoredTensor>& tensors);

}  // namespace pullback
