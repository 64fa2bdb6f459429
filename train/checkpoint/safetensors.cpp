// Saves and loads safetensors files, one tensor at a time.
#include <fcntl.h>

#include <set>

#include "core/buffers.h"
#include "pullback/checkpoint.h"
#include "train/checkpoint/header.h"

namespace pullback {

StateDict load(const std::string& path, Device device) {
  const Call call("load");
  const Uncached uncached;
  const File file(path, O_RDONLY | O_NONBLOCK, path);  // opening a pipe must not wait
  StateDict tensors;
  for (const auto& [name, encoding, shape, begin, end] : read_header(path, file)) {
    const DType dtype = encoding.dtype().value();
    if (encoding == Encoding::of(dtype) && dtype != DType::boolean) {
      Array host = Array::empty(shape, dtype);
      file.read(host.mutable_data(), end - begin);
      tensors[name] = Tensor(host.to(device));
    } else {  // Narrow integers must be widened, and bools made 0 or 1.
      Array bytes = Array::empty({end - begin}, DType::boolean);
      file.read(bytes.mutable_data(), end - begin);
      tensors[name] = Tensor(Foreign::dense(bytes.data(), shape, encoding).copy_to(device));
    }
  }
  return tensors;
}

void save_each(const std::vector<std::string>& names,
               const std::function<Tensor(const std::string&)>& tensor_named,
               const std::string& path) {
  const Call call("save");
  const Uncached uncached;
  std::vector<StoredTensor> layout;
  for (const std::string& name : std::set(names.begin(), names.end())) {
    const Tensor x = tensor_named(name);
    if (!x) throw ValueError("'", name, "' is none, not a tensor. Leave it out.");
    layout.push_back({name, Encoding::of(x.dtype()), x.shape()});
  }
  // Widest first, so that every tensor is aligned for readers that map the file.
  std::stable_sort(layout.begin(), layout.end(), [](const auto& a, const auto& b) {
    return a.encoding.bytes > b.encoding.bytes;
  });
  const std::string header = write_header(layout);

  replace_file(path, [&](const File& file) {
    file.write(header);
    for (const StoredTensor& stored : layout) {
      const Array host = tensor_named(stored.name).array().to(Device());
      if (host.shape() != stored.shape || Encoding::of(host.dtype()) != stored.encoding) {
        throw ValueError("'", stored.name,
                         "' changed its shape or dtype while it was being saved.");
      }
      file.write({static_cast<const char*>(host.data()), static_cast<size_t>(host.bytes())});
    }
  });
}

void save(const StateDict& tensors, const std::string& path) {
  std::vector<std::string> names;
  for (const auto& named : tensors) names.push_back(named.first);
  save_each(
      names, [&](const std::string& name) { return tensors.at(name); }, path);
}

}  // namespace pullback
