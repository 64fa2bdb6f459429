// No JSON tree is built here, since freeing one allocates, and would abort once memory has run out.
#include "train/checkpoint/header.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "pullback/checkpoint.h"

namespace pullback {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Json = nlohmann::json;
constexpr std::string_view metadata = "__metadata__";

struct Format {
  std::string_view code;
  Encoding encoding;
};
constexpr Format formats[] = {
    {"F64", {Encoding::ieee_float, 8}},       {"F32", {Encoding::ieee_float, 4}},
    {"F16", {Encoding::ieee_float, 2}},       {"BF16", {Encoding::brain_float, 2}},
    {"I64", {Encoding::signed_integer, 8}},   {"I32", {Encoding::signed_integer, 4}},
    {"I16", {Encoding::signed_integer, 2}},   {"I8", {Encoding::signed_integer, 1}},
    {"U32", {Encoding::unsigned_integer, 4}}, {"U16", {Encoding::unsigned_integer, 2}},
    {"U8", {Encoding::unsigned_integer, 1}},  {"BOOL", {Encoding::boolean, 1}}};

template <class... Parts>
ValueError damaged(const std::string& path, const Parts&... parts) {
  return ValueError("'", path, "' is damaged, or is not a safetensors file: ", parts...);
}

/// Takes the header's tokens one by one. It skips the metadata, and any field that it does not
/// know.
class HeaderParser : public nlohmann::json_sax<Json> {
 public:
  explicit HeaderParser(const std::string& path) : path_(path) {}

  bool key(std::string& key) override {
    if (depth_ == in_header) {
      name_ = key;
      fields_ = {};
    }
    if (depth_ == in_tensor) field_ = key;
    return true;
  }
  bool start_object(size_t) override {
    if (depth_ > in_header) other_value();
    return descend();
  }
  bool end_object() override { return ascend(); }
  bool start_array(size_t) override {
    if (depth_ == in_tensor && list() != nullptr) {
      list()->emplace();
    } else {
      other_value();
    }
    return descend();
  }
  bool end_array() override { return ascend(); }
  bool number_unsigned(std::uint64_t number) override {
    if (depth_ != in_list || list() == nullptr || !*list() || number > INT64_MAX)
      return other_scalar();
    if ((*list())->size() <= max_rank) (*list())->push_back(static_cast<int64_t>(number));
    return true;
  }
  bool string(std::string& words) override {
    if (depth_ != in_tensor || field_ != "dtype") return other_scalar();
    fields_.code = words;
    return true;
  }
  bool null() override { return other_scalar(); }
  bool boolean(bool) override { return other_scalar(); }
  bool number_integer(int64_t) override { return other_scalar(); }
  bool number_float(double, const std::string&) override { return other_scalar(); }
  bool binary(Json::binary_t&) override { return other_scalar(); }
  bool parse_error(size_t, const std::string&, const Json::exception&) override {
    throw damaged(path_, "its header is not valid JSON",
                  name_.empty() ? "." : text(", at or after tensor '", name_, "'."));
  }

  std::vector<StoredTensor> tensors;

 private:
  enum Depth { outside, in_header, in_tensor, in_list };
  using Counts = std::optional<std::vector<int64_t>>;
  struct Fields {
    std::optional<std::string> code;
    Counts shape, offsets;
    bool malformed = false;
  };

  /// The list of counts that the current field is, if it is one.
  Counts* list() {
    if (name_ == metadata) return nullptr;
    return field_ == "shape"          ? &fields_.shape
           : field_ == "data_offsets" ? &fields_.offsets
                                      : nullptr;
  }

  bool descend() {
    constexpr int64_t deepest = 100;  // far beyond any tensor's fields
    if (++depth_ <= deepest || name_ == metadata) return true;
    throw damaged(path_, "the description of tensor '", name_, "' is too long.");
  }
  bool ascend() {
    if (--depth_ == in_header && name_ != metadata) tensors.push_back(checked_tensor());
    return true;
  }

  /// A value that is fine only in a place that is skipped.
  bool other_value() {
    if (depth_ == outside) throw damaged(path_, "its header is not a JSON object.");
    fields_.malformed |= depth_ == in_header || field_ == "dtype" || list() != nullptr;
    return true;
  }
  /// The same for one that also ends here, as an empty list would.
  bool other_scalar() { return other_value() && descend() && ascend(); }

  StoredTensor checked_tensor() const {
    const auto& [code, lengths, offsets, malformed] = fields_;
    if (malformed || !code || !lengths || !offsets || offsets->size() != 2) {
      throw damaged(path_, "tensor '", name_, "' needs a dtype, a shape and two offsets.");
    }
    const std::string tensor = text("tensor '", name_, "' in '", path_, "'");
    const Format* format = std::find_if(std::begin(formats), std::end(formats),
                                        [&](const Format& f) { return f.code == fields_.code; });
    if (format == std::end(formats)) {
      throw TypeError(tensor, " has dtype ", *code,
                      ", which pullback lacks. Convert it before saving.");
    }
    if (lengths->size() > max_rank) throw ValueError(tensor, " has more than ", max_rank, " axes.");

    StoredTensor stored{name_, format->encoding, Shape(*lengths), (*offsets)[0], (*offsets)[1]};
    try {
      if (stored.end - stored.begin == stored.shape.elements() * stored.encoding.bytes)
        return stored;
    } catch (const MemoryError&) {
      // No file holds that many elements.
    }
    throw damaged(path_, "tensor '", name_, "' is ", *code, stored.shape,
                  ", which does not fit its offsets ", stored.begin, " to ", stored.end, ".");
  }

  const std::string& path_;
  int64_t depth_ = outside;
  std::string name_, field_;
  Fields fields_;
};

std::string json_name(const std::string& name) try {
  if (name == metadata) throw ValueError("the name '", name, "' is reserved. Choose another.");
  return Json(name).dump();
} catch (const Json::type_error& error) {
  throw ValueError("names must be UTF-8: ", error.what());
}

}  // namespace

std::vector<StoredTensor> read_header(const std::string& path, const File& file) {
  const int64_t size = file.size();
  uint64_t length = 0;
  if (size < 8) throw damaged(path, "it has only ", size, " bytes.");
  file.read(&length, 8);
  if (length > static_cast<uint64_t>(std::min(size - 8, max_header_bytes))) {
    throw damaged(path, "it gives its header as ", length, " bytes, but the file has ", size,
                  " and the limit is ", max_header_bytes, ".");
  }
  std::string header(length, '\0');
  file.read(header.data(), std::ssize(header));

  HeaderParser parser(path);
  Json::sax_parse(header, &parser);
  std::vector<StoredTensor> entries = std::move(parser.tensors);
  std::sort(entries.begin(), entries.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::pair(a.begin, a.end) < std::pair(b.begin, b.end);
  });
  const int64_t data_bytes = size - 8 - std::ssize(header);
  int64_t position = 0;
  std::unordered_set<std::string_view> names;
  for (const StoredTensor& entry : entries) {
    if (!names.insert(entry.name).second) {
      throw damaged(path, "it has two tensors named '", entry.name, "'.");
    }
    if (entry.begin != position) {
      throw damaged(path, "tensor '", entry.name, "' starts at byte ", entry.begin,
                    " of the data, but those before it end at ", position, ".");
    }
    if (entry.end > data_bytes) {
      throw damaged(path, "tensor '", entry.name, "' ends at byte ", entry.end,
                    " of the data, which is cut short at ", data_bytes, ".");
    }
    position = entry.end;
  }
  if (position != data_bytes) {
    throw damaged(path, data_bytes - position, " bytes follow its last tensor.");
  }
  return entries;
}

std::string write_header(const std::vector<StoredTensor>& tensors) {
  std::string header = "{";
  int64_t position = 0;
  for (const StoredTensor& tensor : tensors) {
    const Format* format = formats;
    while (format->encoding != tensor.encoding) ++format;
    const int64_t end = position + tensor.shape.elements() * tensor.encoding.bytes;
    std::string fields = text(R"(:{"dtype":")", format->code, R"(","shape":)", tensor.shape,
                              R"(,"data_offsets":[)", position, ",", end, "]}");
    std::erase(fields, ' ');
    header += text(header.size() > 1 ? "," : "", json_name(tensor.name), fields);
    position = end;
  }
  header += "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');  // so that the data is aligned

  const int64_t length = std::ssize(header);
  if (length > max_header_bytes) {
    throw ValueError("the header would take ", length, " bytes, and the limit is ",
                     max_header_bytes, ". Save to several files.");
  }
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

}  // namespace pullback
