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

#include "backends/cpu/conv/winograd_plan.h"
#include "core/environment.h"

namespace pullback::cpu {
namespace winograd {
namespace {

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
      for (int64_t y = 0; y < tile_pixels; ++y)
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
      for (int64_t y = 0; y < tile_pixels; ++y) {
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
