// 3x3 convolution at stride 1 by Winograd's method, whose transforms are in winograd_tiles.h.
//
// Between the transforms there is one matrix product for each of the 36 components:
//
//   results[tile, output]          = pixels[tile, input] * weights[input, output]
//   weight gradient[input, output] = pixels[tile, input]^T * cotangents[tile, output]
//
// An input is one depth tap of one channel, so a volume needs nothing more. Tiles are taken a band
// at a time and outputs a panel at a time, so that a task works within the cache.
#include <atomic>
#include <bit>
#include <vector>

#include "backends/cpu/conv/winograd_tiles.h"
#include "core/environment.h"

namespace pullback::cpu {
namespace winograd {
namespace {

/// A register tile has three quarters of the vector registers, and is as wide as a panel.
constexpr int panel_vectors = 2, panel_outputs = panel_vectors * width;
constexpr int register_rows = vector_registers * 3 / 4 / panel_vectors;
constexpr int window_taps = 9;

/// The distance between components of `size` vectors. Being an odd number of cache lines, it keeps
/// the 36 components in different cache sets.
int64_t component_pitch(int64_t size) {
  constexpr int64_t line = cache_line_bytes / vector_bytes;
  return (ceil_div(size, line) | 1) * line;
}

/// How a pass is cut into strips, bands of strips, and panels.
struct Plan {
  explicit Plan(const Pass& pass) : pass(pass) {
    // Each transformed weight is read once per band, so a band needs many tiles. Beyond that, it
    // grows only as far as its transformed pixels fit the L2 cache.
    constexpr int64_t min_band_tiles = 36, max_band_tiles = 60, band_bytes = 256 * 1024;
    const int64_t fitting = band_bytes / (components * input_vectors * vector_bytes);
    const int64_t target = std::clamp(fitting, min_band_tiles, max_band_tiles);
    const int64_t dilation = pass.x.dilation, spans = ceil_div(pass.x.out, tile_outputs * dilation);
    const int64_t strip_spans = ceil_div(spans, ceil_div(spans * dilation, target));
    strip_columns = std::min(strip_spans * tile_outputs * dilation, pass.x.out);
    strips_per_row = ceil_div(pass.x.out, strip_columns);
    strips = pass.slices() * tile_rows * strips_per_row;
    const int64_t strip_tiles = tiles_along(strip_columns, dilation);
    bands = ceil_div(strips, std::max<int64_t>((target + strip_tiles / 2) / strip_tiles, 1));
    band_tiles = ceil_div(strips, bands) * strip_tiles;
    pixels_pitch = component_pitch(input_vectors * band_tiles);
    outputs_pitch = component_pitch(panel_vectors * band_tiles);
  }

  /// Lists the strips of a band, and returns their number of tiles.
  int64_t list_strips(int64_t band, std::vector<Strip>& list) const {
    const Range own = nth_part(strips, bands, band);
    const int64_t dilation = pass.y.dilation;
    int64_t count = 0;
    list.clear();
    for (int64_t i = own.begin; i < own.end; ++i) {
      const int64_t left = i % strips_per_row * strip_columns, row = i / strips_per_row % tile_rows;
      const Range columns{left, std::min(left + strip_columns, pass.x.out)};
      list.push_back({.slice = i / strips_per_row / tile_rows,
                      .row = row / dilation * tile_outputs * dilation + row % dilation,
                      .columns = columns,
                      .tiles = tiles_along(columns.size(), pass.x.dilation)});
      count += list.back().tiles;
    }
    return count;
  }

  /// Whichever side is smaller is transformed once and shared by all threads: the image or the
  /// weights. The other is transformed piece by piece, by the task that uses the piece.
  bool shares_pixels() const { return tiles <= 2 * pass.outputs; }

  /// Rough costs, in vector multiplications: the transforms of a vector of channels for one tile,
  /// the transform of a vector of weights, and a product with them.
  static constexpr double tile_cost = 300, weight_cost = 200;
  double cost() const {
    const auto weights = static_cast<double>(inputs * output_vectors);
    const double per_tile =
        components * weights + tile_cost * static_cast<double>(input_vectors + output_vectors);
    return static_cast<double>(tiles) * per_tile + weight_cost * weights;
  }
  double direct_cost() const {
    constexpr double unfolding_cost = 1.15;
    return unfolding_cost * static_cast<double>(pass.slices() * pass.y.out * pass.x.out) *
           static_cast<double>(inputs * window_taps * pass.outputs) / width;
  }
  double ns_per_group() const { return cost() * width * ns_per_multiply_add; }

  const Pass& pass;
  int64_t inputs = pass.inputs * pass.z.taps;
  int64_t input_vectors = ceil_div(inputs, width), output_vectors = ceil_div(pass.outputs, width);
  int64_t panels = ceil_div(output_vectors, panel_vectors);
  int64_t tile_rows = tiles_along(pass.y.out, pass.y.dilation);
  int64_t tiles = pass.slices() * tile_rows * tiles_along(pass.x.out, pass.x.dilation);
  int64_t strip_columns, strips_per_row, strips, bands, band_tiles;

  // The layouts of what is transformed, in vectors.
  int64_t pixels_pitch;   // a band's pixels:   [component, vector of inputs, tile]
  int64_t outputs_pitch;  // a band's panel:    [component, vector of outputs, tile]
  int64_t weights_pitch = component_pitch(inputs * panel_vectors);  // [component, input, vector]
};

bool suits(const Pass& pass) {
  static const bool enabled = environment_number("PULLBACK_WINOGRAD", 0, 1).value_or(1) == 1;
  // A strip holds at least as many tiles as the dilation, and must still fit the cache.
  constexpr int64_t max_dilation = 64;
  const auto fits = [](const Window& w) {
    return w.taps == 3 && w.stride == 1 && w.dilation <= max_dilation;
  };
  const bool has_dense_rows = pass.x.result_stride == 1 && pass.y.result_stride == pass.x.out;
  if (!enabled || !fits(pass.y) || !fits(pass.x) || !has_dense_rows) return false;
  const Plan plan(pass);
  return plan.cost() < plan.direct_cost();
}

// ---- The products ----

/// results[tile, output] = the sum over the inputs of pixels[tile, input] * weights[input, output],
/// for `Rows` tiles. `stride` is the distance between two vectors of one tile. The hardware does
/// not foresee such steps, so this prefetches the same tiles of the next component, `ahead`.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Floats* pixels, const Floats* weights, int64_t inputs,
                                      int64_t stride, int64_t ahead, Floats* results) {
  Floats sums[Rows][Vectors] = {};
  const auto add_input = [&](int lane) __attribute__((always_inline)) {
    const float* column = reinterpret_cast<const float*>(pixels) + lane;
    PULLBACK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += column[r * width] * weights[v];
    }
    weights += panel_vectors;
  };
  for (; inputs > 0; inputs -= width, pixels += stride) {
    const int count = static_cast<int>(std::min<int64_t>(inputs, width));
    prefetch<l2_cache>(pixels + ahead, Rows);
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) add_input(lane);
  }
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) results[v * stride + r] = sums[r][v];
  }
}

/// gradient[input, output] += the sum over the tiles of pixels[tile, input] * cotangents[tile,
/// output], for `Rows` inputs from `first_input` on.
template <int Rows, int Vectors>
[[gnu::noinline]] void add_outer_products(const Floats* pixels, uint64_t first_input,
                                          const Floats* cotangents, int64_t tiles, int64_t stride,
                                          Floats* gradient, WriteMode mode) {
  const float* rows[Rows];
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const uint64_t input = first_input + r;
    rows[r] = reinterpret_cast<const float*>(pixels + input / width * stride) + input % width;
  }
  Floats* const to = gradient + first_input * panel_vectors;
  prefetch(to, Rows * panel_vectors);
  Floats sums[Rows][Vectors] = {};
  for (int64_t tile = 0; tile < tiles; ++tile) {
    PULLBACK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] += rows[r][tile * width] * cotangents[v * stride + tile];
    }
  }
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Floats& total = to[r * panel_vectors + v];
      total = mode == WriteMode::add ? total + sums[r][v] : sums[r][v];
    }
  }
}

// ---- The steps that tasks are made of ----

/// One thread's working memory, and the band that it is at.
class Worker {
 public:
  Worker(const Plan& plan, std::atomic<bool>& all_finite)
      : plan_(plan),
        pass_(plan.pass),
        all_finite_(all_finite),
        transformer_(pass_, plan.strip_columns),
        outputs_(components * plan.outputs_pitch) {}

  void move_to(int64_t group, int64_t band) {
    group_ = group;
    tiles_ = plan_.list_strips(band, strips_);
  }

  /// Transforms these vectors of inputs of the band.
  void transform_pixels(const float* image, Range vectors, Floats* pixels) const {
    const int64_t depth_taps = pass_.z.taps, channel_stride = pass_.image_channel_stride();
    for (int64_t v = vectors.begin; v < vectors.end; ++v) {
      const auto rows_of = [&](int64_t slice) {
        int64_t channel = v * width / depth_taps, tap = v * width % depth_taps;
        return LaneRows(plan_.inputs - v * width, [&](int) {
          const int64_t plane = pass_.image_offset(group_, slice, tap);
          const int64_t offset = plane < 0 ? plane : plane + channel * channel_stride;
          if (++tap == depth_taps) tap = 0, ++channel;
          return offset;
        });
      };
      each_strip(rows_of, [&](const Strip& strip, const LaneRows& rows, int64_t tile) {
        transformer_.transform_image(image, rows, strip, pixels + v * plan_.band_tiles + tile,
                                     plan_.pixels_pitch);
      });
    }
  }

  void transform_weights(const float* weight, int64_t group, int64_t panel, Floats* to) const {
    const bool reversed = pass_.x.weight_stride < 0;
    const int64_t pitch = plan_.weights_pitch;
    each_window(group, panel, [&](const LaneRows& rows, int64_t offset, int64_t index) {
      Floats taps[window_taps], columns[tile_pixels * 3];
      rows.read(weight + offset, window_taps, taps);
      if (reversed) std::reverse(taps, taps + window_taps);
      PULLBACK_UNROLL
      for (int x = 0; x < 3; ++x) transform_line<3>(from_weights, taps + x, 3, columns + x, 3);
      PULLBACK_UNROLL
      for (int y = 0; y < tile_pixels; ++y)
        transform_line<3>(from_weights, columns + 3 * y, 1, to + y * tile_pixels * pitch + index,
                          pitch);
    });
  }

  /// Computes and stores one panel of the band's result.
  void convolve(const Floats* pixels, const Floats* weights, int64_t panel, const float* bias,
                float* result) const {
    const int64_t stride = plan_.band_tiles;
    with_count<panel_vectors>(vectors_of(panel), [&]<int Vectors>(Int<Vectors>) {
      for (int i = 0; i < components; ++i) {
        each_row_tile<register_rows>(tiles_, [&]<int Rows>(int64_t tile, Int<Rows>) {
          multiply_tiles<Rows, Vectors>(
              pixels + i * plan_.pixels_pitch + tile, weights + i * plan_.weights_pitch,
              plan_.inputs, stride, plan_.pixels_pitch, outputs_ + i * plan_.outputs_pitch + tile);
        });
      }
    });
    Floats not_finite{};
    each_output_strip(panel, [&](const Strip& strip, const LaneRows& rows, int64_t output,
                                 Floats* tiles) {
      const Floats shift =
          bias ? load(bias + group_ * pass_.outputs + output, pass_.outputs - output) : Floats{};
      not_finite +=
          transformer_.store_outputs(tiles, plan_.outputs_pitch, shift, strip, rows, result);
    });
    report(not_finite);
  }

  /// Adds the band's share to one panel of the transformed weight gradient.
  void accumulate(const Floats* pixels, const float* cotangent, int64_t panel, Floats* gradient,
                  WriteMode mode) const {
    each_output_strip(panel, [&](const Strip& strip, const LaneRows& rows, int64_t, Floats* tiles) {
      transformer_.transform_cotangent(cotangent, rows, strip, tiles, plan_.outputs_pitch);
    });
    with_count<panel_vectors>(vectors_of(panel), [&]<int Vectors>(Int<Vectors>) {
      for (int i = 0; i < components; ++i) {
        each_row_tile<register_rows>(plan_.inputs, [&]<int Rows>(int64_t input, Int<Rows>) {
          add_outer_products<Rows, Vectors>(
              pixels + i * plan_.pixels_pitch, input, outputs_ + i * plan_.outputs_pitch, tiles_,
              plan_.band_tiles, gradient + i * plan_.weights_pitch, mode);
        });
      }
    });
  }

  void store_weight_gradient(const Floats* from, int64_t panel, float* gradient) const {
    const int64_t pitch = plan_.weights_pitch;
    Floats not_finite{};
    each_window(group_, panel, [&](const LaneRows& rows, int64_t offset, int64_t index) {
      Floats columns[tile_pixels * 3], taps[window_taps];
      PULLBACK_UNROLL
      for (int y = 0; y < tile_pixels; ++y) {
        transform_line<tile_pixels>(to_weight_gradients, from + y * tile_pixels * pitch + index,
                                    pitch, columns + 3 * y, 1);
      }
      PULLBACK_UNROLL
      for (int x = 0; x < 3; ++x)
        transform_line<tile_pixels>(to_weight_gradients, columns + x, 3, taps + x, 3);
      for (const Floats tap : taps) not_finite += tap * 0;
      rows.write(taps, window_taps, gradient + offset);
    });
    report(not_finite);
  }

 private:
  int64_t vectors_of(int64_t panel) const {
    return std::min<int64_t>(plan_.output_vectors - panel * panel_vectors, panel_vectors);
  }

  /// Calls `body(strip, rows_of(its slice), its first tile)` for each strip of the band.
  template <class RowsOf, class Body>
  void each_strip(const RowsOf& rows_of, const Body& body) const {
    int64_t tile = 0;
    for (auto strip = strips_.begin(); strip != strips_.end();) {
      const int64_t slice = strip->slice;
      const LaneRows rows = rows_of(slice);
      for (; strip != strips_.end() && strip->slice == slice; tile += strip->tiles, ++strip)
        body(*strip, rows, tile);
    }
  }

  /// Calls `body(strip, its rows in the result, first output, its tiles)` for a panel's vectors.
  template <class Body>
  void each_output_strip(int64_t panel, const Body& body) const {
    for (int64_t v = 0; v < vectors_of(panel); ++v) {
      const int64_t output = panel * panel_outputs + v * width;
      const auto rows_of = [&](int64_t slice) {
        const int64_t start = pass_.result_offset(group_, slice);
        return LaneRows(pass_.outputs - output, [&](int lane) {
          return start + (output + lane) * pass_.result_channel_stride;
        });
      };
      each_strip(rows_of, [&](const Strip& strip, const LaneRows& rows, int64_t tile) {
        body(strip, rows, output, outputs_ + v * plan_.band_tiles + tile);
      });
    }
  }

  /// Calls `body(rows, offset, index)` for each vector of a panel's 3x3 windows of weights. Their
  /// taps start at `offset` in `rows`, and `index` is their place within a transformed component.
  template <class Body>
  void each_window(int64_t group, int64_t panel, const Body& body) const {
    const auto rows_of = [&](int64_t v) {
      const int64_t output = panel * panel_outputs + v * width;
      return LaneRows(pass_.outputs - output, [&](int lane) {
        return group * pass_.weight_group_stride + (output + lane) * pass_.weight_output_stride;
      });
    };
    const LaneRows rows[panel_vectors] = {rows_of(0), rows_of(1)};
    const int64_t vectors = vectors_of(panel);
    for (int64_t channel = 0, index = 0; channel < pass_.inputs; ++channel) {
      for (int64_t tap = 0; tap < pass_.z.taps; ++tap, index += panel_vectors) {
        const int64_t offset = channel * pass_.weight_input_stride + pass_.z.weight_offset(tap);
        for (int64_t v = 0; v < vectors; ++v) body(rows[v], offset, index + v);
      }
    }
  }

  void report(Floats not_finite) const {
    for (int lane = 0; lane < width; ++lane) {
      if (not_finite[lane] != 0) all_finite_ = false;
    }
  }

  const Plan& plan_;
  const Pass& pass_;
  std::atomic<bool>& all_finite_;
  StripTransformer transformer_;
  Scratch<Floats> outputs_;  // one panel of the band's results or cotangents
  int64_t group_ = 0, tiles_ = 0;
  std::vector<Strip> strips_;
};

/// Runs a pass's tasks on all threads, and remembers whether they all gave finite values.
class Tasks {
 public:
  explicit Tasks(const Pass& pass) : plan(pass) {}

  /// Calls `body(worker, scratch, group, i)` for each group and each i below `count`.
  template <class Body>
  void run(int64_t count, int64_t scratch_size, const Body& body) {
    const double ns_per_task = plan.ns_per_group() / static_cast<double>(count);
    parallel_for(plan.pass.groups * count, ns_per_task, [&](int64_t begin, int64_t end) {
      Worker worker(plan, all_finite);
      const Scratch<Floats> scratch(scratch_size);
      for (int64_t i = begin; i < end && all_finite; ++i)
        body(worker, static_cast<Floats*>(scratch), i / count, i % count);
    });
  }

  /// Transforms the whole image, and calls `body(worker, scratch, group, panel, each_band)` for
  /// each panel. `each_band(f)` moves the worker to each band in turn, and calls `f(band, its
  /// pixels)`.
  template <class Body>
  void run_by_panels(const float* image, const Body& body) {
    const Scratch<Floats> pixels(plan.pass.groups * plan.bands * band_size);
    const auto pixels_of = [&](int64_t group, int64_t band) {
      return pixels + (group * plan.bands + band) * band_size;
    };
    constexpr int64_t vectors_per_task = 4;
    const int64_t parts = ceil_div(plan.input_vectors, vectors_per_task);
    run(plan.bands * parts, 0, [&](Worker& worker, Floats*, int64_t group, int64_t i) {
      worker.move_to(group, i / parts);
      worker.transform_pixels(image, nth_part(plan.input_vectors, parts, i % parts),
                              pixels_of(group, i / parts));
    });
    run(plan.panels, panel_size,
        [&](Worker& worker, Floats* scratch, int64_t group, int64_t panel) {
          body(worker, scratch, group, panel, [&](const auto& f) {
            for (int64_t band = 0; band < plan.bands; ++band) {
              worker.move_to(group, band);
              f(band, pixels_of(group, band));
            }
          });
        });
  }

  const Plan plan;
  const int64_t band_size = components * plan.pixels_pitch,
                panel_size = components * plan.weights_pitch;
  std::atomic<bool> all_finite = true;
};

WriteMode first_overwrites(bool is_first) {
  return is_first ? WriteMode::overwrite : WriteMode::add;
}

bool convolve(const Pass& pass, const float* image, const float* weight, const float* bias,
              float* result) {
  Tasks tasks(pass);
  const Plan& plan = tasks.plan;
  if (plan.shares_pixels()) {
    tasks.run_by_panels(image, [&](Worker& worker, Floats* weights, int64_t group, int64_t panel,
                                   const auto& each_band) {
      worker.transform_weights(weight, group, panel, weights);
      each_band([&](int64_t, const Floats* pixels) {
        worker.convolve(pixels, weights, panel, bias, result);
      });
    });
    return tasks.all_finite;
  }

  const Scratch<Floats> weights(pass.groups * plan.panels * tasks.panel_size);
  const auto weights_of = [&](int64_t group, int64_t panel) {
    return weights + (group * plan.panels + panel) * tasks.panel_size;
  };
  tasks.run(plan.panels, 0, [&](Worker& worker, Floats*, int64_t group, int64_t panel) {
    worker.transform_weights(weight, group, panel, weights_of(group, panel));
  });
  tasks.run(plan.bands, tasks.band_size,
            [&](Worker& worker, Floats* pixels, int64_t group, int64_t band) {
              worker.move_to(group, band);
              worker.transform_pixels(image, {0, plan.input_vectors}, pixels);
              for (int64_t panel = 0; panel < plan.panels; ++panel) {
                worker.convolve(pixels, weights_of(group, panel), panel, bias, result);
              }
            });
  return tasks.all_finite;
}

bool weight_gradient(const Pass& pass, const float* image, const float* cotangent,
                     float* gradient) {
  Tasks tasks(pass);
  const Plan& plan = tasks.plan;
  if (plan.shares_pixels()) {
    tasks.run_by_panels(
        image, [&](Worker& worker, Floats* sums, int64_t, int64_t panel, const auto& each_band) {
          each_band([&](int64_t band, const Floats* pixels) {
            worker.accumulate(pixels, cotangent, panel, sums, first_overwrites(band == 0));
          });
          worker.store_weight_gradient(sums, panel, gradient);
        });
    return tasks.all_finite;
  }

  // The bands are split into parts by the shapes alone, and each part has a gradient of its own.
  // Transforming that back costs as much as a few tiles do, so a part needs many of them. A power
  // of two shares evenly among the usual numbers of cores.
  constexpr int64_t min_part_tiles = 192, max_parts = 32;
  const uint64_t wanted = std::clamp<int64_t>(plan.tiles / min_part_tiles, 2, max_parts);
  const int64_t parts = std::min(static_cast<int64_t>(std::bit_floor(wanted)), plan.bands);
  const int64_t size = pass.groups * pass.weight_group_stride;
  sum_partials(parts, size, gradient, [&](float* partials) {
    const int64_t scratch_size = tasks.band_size + plan.panels * tasks.panel_size;
    tasks.run(parts, scratch_size,
              [&](Worker& worker, Floats* pixels, int64_t group, int64_t part) {
                const auto sums_of = [&](int64_t panel) {
                  return pixels + tasks.band_size + panel * tasks.panel_size;
                };
                const Range bands = nth_part(plan.bands, parts, part);
                for (int64_t band = bands.begin; band < bands.end; ++band) {
                  worker.move_to(group, band);
                  worker.transform_pixels(image, {0, plan.input_vectors}, pixels);
                  for (int64_t panel = 0; panel < plan.panels; ++panel) {
                    worker.accumulate(pixels, cotangent, panel, sums_of(panel),
                                      first_overwrites(band == bands.begin));
                  }
                }
                for (int64_t panel = 0; panel < plan.panels; ++panel)
                  worker.store_weight_gradient(sums_of(panel), panel, partials + part * size);
              });
  });
  return tasks.all_finite;
}

}  // namespace
}  // namespace winograd

bool convolve_by_winograd(const Pass& pass, const float* image, const float* weight,
                          const float* bias, float* result) {
  return winograd::suits(pass) && winograd::convolve(pass, image, weight, bias, result);
}

bool weight_gradient_by_winograd(const Pass& pass, const float* image, const float* cotangent,
                                 float* gradient) {
  return winograd::suits(pass) && winograd::weight_gradient(pass, image, cotangent, gradient);
}

}  // namespace pullback::cpu
