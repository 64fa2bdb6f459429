// The header is parsed as a stream of tokens and written as text. No JSON tree is built, because
// destroying one allocates, which would abort the program once memory has run out.
#include "train/checkpoint/header.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "pullback/checkpoint.h"

namespace pullback {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Json = nlohmann::json;
constexpr std::string_view metadata = "__metadata__";  // the one key that is not a tensor's name
constexpr int64_t length_bytes = 8;                    // of the header's length, which comes first

/// A dtype's name in a safetensors file, and its encoding.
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

/// Collects the tensors from the header's tokens. It skips the metadata and any unknown field.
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
    if (depth_ > in_header) unexpected_value();
    return open_level();
  }
  bool end_object() override { return close_level(); }
  bool start_array(size_t) override {
    if (depth_ == in_tensor && current_list() != nullptr) {
      current_list()->emplace();
    } else {
      unexpected_value();
    }
    return open_level();
  }
  bool end_array() override { return close_level(); }
  bool number_unsigned(std::uint64_t number) override {
    IntegerList* list = current_list();
    if (depth_ != in_list || list == nullptr || !*list || number > INT64_MAX)
      return unexpected_scalar();
    // One more than `max_rank` is enough to tell that a list is too long.
    if ((*list)->size() <= max_rank) (*list)->push_back(static_cast<int64_t>(number));
    return true;
  }
  bool string(std::string& words) override {
    if (depth_ != in_tensor || field_ != "dtype") return unexpected_scalar();
    fields_.code = words;
    return true;
  }
  bool null() override { return unexpected_scalar(); }
  bool boolean(bool) override { return unexpected_scalar(); }
  bool number_integer(int64_t) override { return unexpected_scalar(); }
  bool number_float(double, const std::string&) override { return unexpected_scalar(); }
  bool binary(Json::binary_t&) override { return unexpected_scalar(); }
  bool parse_error(size_t, const std::string&, const Json::exception&) override {
    throw damaged(path_, "its header is not valid JSON",
                  name_.empty() ? "." : text(", at or after tensor '", name_, "'."));
  }

  std::vector<StoredTensor> tensors;

 private:
  /// How many objects and lists are open at each level of {name: {field: [integers]}}.
  enum Depth { outside, in_header, in_tensor, in_list };
  using IntegerList = std::optional<std::vector<int64_t>>;
  struct Fields {
    std::optional<std::string> code;
    IntegerList shape, offsets;
    bool malformed = false;
  };

  /// Where the current field is stored if it should be a list of integers, and otherwise null.
  IntegerList* current_list() {
    if (name_ == metadata) return nullptr;
    if (field_ == "shape") return &fields_.shape;
    return field_ == "data_offsets" ? &fields_.offsets : nullptr;
  }

  bool open_level() {
    constexpr int64_t max_depth = 100;  // far beyond any tensor's fields
    if (++depth_ <= max_depth || name_ == metadata) return true;
    throw damaged(path_, "the description of tensor '", name_, "' is too long.");
  }
  bool close_level() {
    if (--depth_ == in_header && name_ != metadata) tensors.push_back(checked_tensor());
    return true;
  }

  /// Handles a value of no expected type. Unless it is skipped, that makes the tensor malformed.
  bool unexpected_value() {
    if (depth_ == outside) throw damaged(path_, "its header is not a JSON object.");
    fields_.malformed |= depth_ == in_header || field_ == "dtype" || current_list() != nullptr;
    return true;
  }
  /// The same for a scalar, which is treated as a container that opens and closes at once.
  bool unexpected_scalar() { return unexpected_value() && open_level() && close_level(); }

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
      const int64_t bytes = stored.shape.elements() * stored.encoding.bytes;
      if (stored.end - stored.begin == bytes) return stored;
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

/// Checks that the names differ, and that the sorted tensors fill `data_bytes` without gaps.
void check_layout(const std::string& path, const std::vector<StoredTensor>& entries,
                  int64_t data_bytes) {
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
}

}  // namespace

std::vector<StoredTensor> read_header(const std::string& path, const File& file) {
  const int64_t size = file.size();
  uint64_t length = 0;
  if (size < length_bytes) throw damaged(path, "it has only ", size, " bytes.");
  file.read(&length, length_bytes);
  if (length > static_cast<uint64_t>(std::min(size - length_bytes, max_header_bytes))) {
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
  check_layout(path, entries, size - length_bytes - std::ssize(header));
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
