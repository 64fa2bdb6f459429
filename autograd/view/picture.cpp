#include "autograd/view/picture.h"

#include "autograd/view/json.h"

namespace pullback {
namespace {

/// Numbers are shown if they fit in this many rows and columns. That allows 8 by 8, ten classes,
/// and the two planes of an 8 by 8 field. A longer vector is wrapped.
constexpr int64_t max_number_rows = 16, max_number_columns = 12, wrapped_columns = 8;
/// Axes shorter than these are more likely to be a filter's taps or a few features than pixels.
constexpr int64_t min_image_side = 4, min_colour_side = 8, min_field_side = 3;
/// More arrows to a side than this cannot be told apart, and more tiles would not fit the page.
constexpr int64_t max_arrows = 14, max_tiles = 4;

/// A tensor as a list of items, such as a batch's images. Each has channels of rows and columns.
struct Layout {
  enum class Kind { matrix, image, field };

  int64_t planes() const { return items * channels; }
  /// The offset of an element. Plane p is channel p % channels of item p / channels.
  int64_t at(int64_t plane, int64_t row, int64_t column) const {
    if (!channels_last) return (plane * rows + row) * columns + column;
    return ((plane / channels * rows + row) * columns + column) * channels + plane % channels;
  }

  Kind kind;
  int64_t rows, columns, channels = 1;
  bool channels_last = false;
  int64_t items = 1;
};

bool has_few_numbers(const Layout& layout) {
  return layout.planes() * layout.rows <= max_number_rows && layout.columns <= max_number_columns;
}

/// Guesses from the shape of a tensor that is not empty.
Layout layout_of(const Shape& given) {
  using Kind = Layout::Kind;
  const int64_t size = given.elements();
  const auto stacked = [&](Layout layout) {
    layout.items = size / (layout.rows * layout.columns * layout.channels);
    return layout;
  };
  Shape shape = given;
  while (shape.rank() > 2 && shape[-1] == 1) shape = shape.part(0, shape.rank() - 1);
  if (shape.rank() < 2) return {Kind::matrix, 1, size};

  // If axes of length 1 were dropped, they were the channels.
  if (shape.rank() >= 3 && shape.rank() == given.rank()) {
    const int64_t side = std::min(shape[-3], shape[-2]);
    if ((shape[-1] == 2 && side >= min_field_side) || (shape[-1] == 3 && side >= min_colour_side)) {
      return stacked(
          {shape[-1] == 2 ? Kind::field : Kind::image, shape[-3], shape[-2], shape[-1], true});
    }
  }
  if (std::min(shape[-2], shape[-1]) >= min_image_side) {
    const bool is_rgb = shape.rank() >= 3 && shape.rank() == given.rank() && shape[-3] == 3 &&
                        std::min(shape[-2], shape[-1]) >= min_colour_side;
    const Layout image = stacked({Kind::image, shape[-2], shape[-1], is_rgb ? 3 : 1});
    if (given.rank() > 2 || !has_few_numbers(image)) return image;
  }
  const Layout matrices = stacked({Kind::matrix, shape[-2], shape[-1]});
  if (matrices.items == 1 || has_few_numbers(matrices)) return matrices;
  const int64_t rows = *std::find_if(shape.begin(), shape.end(), [](int64_t n) { return n > 1; });
  return {Kind::matrix, rows, size / rows};
}

std::string numbers_json(const Values& values, Layout layout) {
  const bool is_wrapped = layout.planes() * layout.rows == 1 &&
                          layout.columns > max_number_columns &&
                          layout.columns <= wrapped_columns * wrapped_columns;
  if (!is_wrapped && !has_few_numbers(layout)) return "null";
  std::vector<std::string> planes;
  for (int64_t plane = 0; plane < layout.planes(); ++plane) {
    std::vector<std::string> cells;
    for (int64_t i = 0; i < layout.rows * layout.columns; ++i) {
      cells.push_back(
          json::number(values[layout.at(plane, i / layout.columns, i % layout.columns)]));
    }
    planes.push_back(json::array(cells));
  }
  return json::object({{"columns", to_text(is_wrapped ? wrapped_columns : layout.columns)},
                       {"planes", json::array(planes)}});
}

/// What a cell that covers several elements shows. Either way, a NaN among them stays visible.
enum class Pool { mean, most_extreme };

Values shrink(const Values& values, const Layout& layout, int64_t plane, int64_t rows,
              int64_t columns, Pool pool) {
  Values cells(rows * columns), counts(cells.size());
  for (int64_t row = 0; row < layout.rows; ++row) {
    for (int64_t column = 0; column < layout.columns; ++column) {
      const int64_t i = row * rows / layout.rows * columns + column * columns / layout.columns;
      const double value = values[layout.at(plane, row, column)];
      if (pool == Pool::mean) {
        cells[i] += (value - cells[i]) / ++counts[i];
      } else if (std::isnan(value) || std::abs(value) > std::abs(cells[i])) {
        cells[i] = value;
      }
    }
  }
  return cells;
}

/// Two hexadecimal digits for each cell: 00 at `low`, fe at `high`, and ff if it is not finite.
std::string levels_json(const Values& cells, double low, double high) {
  constexpr int top_level = 0xfe, not_finite = 0xff;
  const double half_span = high / 2 - low / 2;  // The whole span could overflow.
  std::string levels;
  for (const double cell : cells) {
    const double fraction = half_span > 0 ? (cell / 2 - low / 2) / half_span : 0.5;
    const long level =
        std::isfinite(cell) ? std::lround(std::clamp(fraction, 0.0, 1.0) * top_level) : not_finite;
    levels += {"0123456789abcdef"[level / 16], "0123456789abcdef"[level % 16]};
  }
  return json::string(levels);
}

/// Turns positions into the way from each pixel to the place that it reads, in pixels.
void subtract_identity(Values& values, const Layout& layout, Meaning meaning) {
  for (int64_t i = 0; i < layout.rows * layout.columns; ++i) {
    const int64_t own[] = {i % layout.columns, i / layout.columns};
    const int64_t lengths[] = {layout.columns, layout.rows};
    for (const int axis : {0, 1}) {
      double& x = values[2 * i + axis];
      const auto length = static_cast<double>(lengths[axis]);
      if (meaning == Meaning::edge_positions) x = ((x + 1) * length - 1) / 2;
      if (meaning == Meaning::centre_positions) x = (x + 1) * (length - 1) / 2;
      x -= static_cast<double>(own[axis]);
    }
  }
}

/// The first item of a field.
json::Members arrows(Values values, const Layout& layout, Meaning meaning) {
  const bool are_positions = meaning != Meaning::value && meaning != Meaning::gradient;
  if (are_positions) subtract_identity(values, layout, meaning);
  const int64_t longer = std::max(layout.rows, layout.columns);
  const auto fewer = [&](int64_t n) {
    return std::clamp(n * max_arrows / longer, std::min(n, min_field_side), n);
  };
  const int64_t rows = fewer(layout.rows), columns = fewer(layout.columns);
  std::vector<std::string> components;
  for (const int axis : {0, 1}) {
    std::vector<std::string> cells;
    for (const double x : shrink(values, layout, axis, rows, columns, Pool::mean))
      cells.push_back(json::number(x));
    components.push_back(json::array(cells));
  }
  return {{"style", json::string(are_positions ? "positions" : "arrows")},
          {"rows", to_text(rows)},
          {"columns", to_text(columns)},
          {"components", json::array(components)},
          {"tileCount", to_text(layout.items)}};
}

/// The first few planes, in colour, in grey, or as heat maps with 0 in the middle of their scale.
json::Members tiles(const Values& values, const Layout& layout, Meaning meaning, double low,
                    double high, int64_t max_cells) {
  const bool is_photograph = layout.kind == Layout::Kind::image && meaning == Meaning::value;
  const bool is_rgb = is_photograph && layout.channels == 3;
  const bool is_heat_map = !is_rgb && !(is_photograph && low >= 0);
  if (is_heat_map) high = std::max(-low, high);
  low = is_heat_map ? -high : std::min(low, 0.0);
  if (high == 0 && low == 0 && !is_heat_map) high = 1;

  const int64_t planes_per_tile = is_rgb ? 3 : 1, tile_count = layout.planes() / planes_per_tile;
  const int64_t planes = std::min(tile_count, max_tiles) * planes_per_tile;
  const auto side = static_cast<int64_t>(std::sqrt(max_cells / planes)) + 1;
  const int64_t rows = std::min(layout.rows, side), columns = std::min(layout.columns, side);
  std::vector<std::string> levels;
  for (int64_t plane = 0; plane < planes; ++plane) {
    const Pool pool = is_heat_map ? Pool::most_extreme : Pool::mean;
    levels.push_back(levels_json(shrink(values, layout, plane, rows, columns, pool), low, high));
  }
  return {{"style", json::string(is_heat_map ? "heat"
                                 : is_rgb    ? "rgb"
                                             : "grey")},
          {"rows", to_text(rows)},
          {"columns", to_text(columns)},
          {"scale", json::array({json::number(low), json::number(high)})},
          {"levels", json::array(levels)},
          {"tileCount", to_text(tile_count)}};
}

}  // namespace

std::string picture_json(const Tensor& x, Meaning meaning, int64_t max_cells) {
  json::Members members{{"shape", json::string(to_text(x.shape()))}, {"size", to_text(x.size())}};
  if (x.size() == 0) return json::object(members);

  const Values values = to_host(x);
  double low = infinity, high = -infinity;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  if (low > high) low = high = 0;

  const Layout layout = layout_of(x.shape());
  json::Members picture = layout.kind == Layout::Kind::field
                              ? arrows(values, layout, meaning)
                              : tiles(values, layout, meaning, low, high, max_cells);
  picture.emplace_back("height", to_text(layout.rows));
  picture.emplace_back("width", to_text(layout.columns));
  members.insert(members.end(),
                 {{"low", json::number(low)},
                  {"high", json::number(high)},
                  {"notFinite", to_text(x.size() - count_finite(values))},
                  {"isMatrix", layout.kind == Layout::Kind::matrix ? "true" : "false"},
                  {"numbers", numbers_json(values, layout)},
                  {"picture", json::object(picture)}});
  return json::object(members);
}

}  // namespace pullback
