// Convolution by the direct method, as matrix products with vectors along the pixels of a band:
//
//   result          = weight * unfolded image
//   weight gradient = cotangent * (unfolded image)^T
#include "backends/cpu/conv/unfolded.h"

namespace pullback::cpu {
namespace {

/// The sums of a register tile take three quarters of the vector registers.
constexpr int tile_sums = vector_registers * 3 / 4;

/// Channels are taken in blocks, so that a block's weights and pixels stay in the L2 cache.
constexpr int64_t max_block_outputs = 128, max_block_terms = 192;

struct ChannelBlocks {
  explicit ChannelBlocks(const Pass& pass)
      : of_outputs(ceil_div(pass.outputs, max_block_outputs)),
        of_inputs(
            ceil_div(pass.inputs,
                     std::max<int64_t>(max_block_terms / std::max<int64_t>(pass.taps(), 1), 1))),
        max_outputs(ceil_div(pass.outputs, of_outputs)),
        max_inputs(ceil_div(pass.inputs, of_inputs)) {}

  int64_t of_outputs, of_inputs;    // how many blocks there are
  int64_t max_outputs, max_inputs;  // the most channels in one
};

/// Copying a pixel costs about as much as this many multiplications by it.
constexpr int64_t copy_cost = 12;

/// Bands of `usual_pixels`, or of down to a quarter of that if there would be too few for the
/// threads. With few channels they grow until they fill the L1 cache, since each band has a fixed
/// cost. Taps share copies if that spares more than the margins waste.
template <class T>
Bands choose_bands(const Pass& pass, const ChannelBlocks& blocks, int64_t usual_pixels,
                   Sharing sharing) {
  constexpr int64_t l1_elements = 24 * 1024 / sizeof(T), min_tasks = 4;
  const int64_t work = pass.groups * blocks.of_outputs * pass.slices() * pass.y.out * pass.x.out;
  const int64_t pixels = std::clamp(ceil_div(work, min_tasks), usual_pixels / 4, usual_pixels);
  const auto bands_with = [&](ColumnCopies x) {
    const int64_t per_pixel = blocks.max_inputs * pass.z.taps * x.copies + blocks.max_outputs;
    return Bands(pass, std::max(l1_elements / per_pixel, pixels), x);
  };
  const auto cost_per_pixel = [&](const Bands& bands) {
    const int64_t copying = copy_cost * bands.copies.copies * std::min(pass.y.stride, pass.y.taps);
    const auto cost = static_cast<double>(copying + blocks.max_outputs * pass.y.taps * pass.x.taps);
    return cost * static_cast<double>(bands[0].line()) /
           static_cast<double>(bands[0].columns.size());
  };
  const Bands separate = bands_with(ColumnCopies::one_per_tap(pass.x));
  const Bands shared = bands_with(ColumnCopies::shared(pass.x));
  const bool shares =
      sharing == Sharing::allowed && cost_per_pixel(shared) < cost_per_pixel(separate);
  return shares ? shared : separate;
}

/// Whether all of a band's pixels are evenly spaced in the result.
bool is_one_run(const Pass& pass, const Band& band) {
  return band.slices.size() == 1 && band.margin == 0 &&
         pass.y.result_stride == band.columns.size() * pass.x.result_stride;
}

/// Calls `body(offset in the band, offset in a channel of the result, length)` for each run of a
/// band's pixels that is evenly spaced in the result.
template <class Body>
PULLBACK_INLINE void each_run(const Pass& pass, const Band& band, const int64_t* slice_offsets,
                              const Body& body) {
  const int64_t line = band.line(), slices = band.slices.size();
  int64_t corner = pass.y.result_offset(band.rows.begin) + pass.x.result_offset(band.columns.begin);
  const int64_t rows = is_one_run(pass, band) ? 1 : band.rows.size();
  const int64_t length = is_one_run(pass, band) ? band.pixels() : band.columns.size();
  for (int64_t row = 0; row < rows; ++row, corner += pass.y.result_stride) {
    for (int64_t s = 0; s < slices; ++s)
      body((row * slices + s) * line, slice_offsets[s] + corner, length);
  }
}

void list_slice_offsets(const Pass& pass, int64_t group, const Band& band,
                        std::vector<int64_t>& offsets) {
  offsets.clear();
  for (int64_t s = band.slices.begin; s < band.slices.end; ++s)
    offsets.push_back(pass.result_offset(group, s));
}

// ---- The result ----

/// Up to this many rows get a wider tile, to have enough independent sums in flight.
constexpr int few_rows = 3;

/// sums[output, pixel] = bias[output] + the sum over the terms of weight[output, term] *
/// pixels[term, pixel]. To add to the sums instead leaves out the bias.
template <class T>
struct BandProduct {
  template <int Rows, int Vectors>
  [[gnu::noinline]] void tile(int64_t row, int64_t column) const {
    const T* w = weight + row * weight_stride;
    const T* const pixel_columns = pixels + column;
    const int64_t stride = weight_stride, pitch = sums_pitch;
    Vec<T> tile_sum[Rows][Vectors] = {};
    for (const int64_t *term = terms, *end = terms + term_count; term != end; ++term, ++w) {
      const T* p = pixel_columns + *term;
      // The shorter side of the tile is held in the registers that the sums leave free.
      PULLBACK_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = Rows < Vectors ? i % Rows : i / Vectors;
        const int v = Rows < Vectors ? i / Rows : i % Vectors;
        tile_sum[r][v] += w[r * stride] * load(p + v * lanes<T>);
      }
    }
    T* const corner = sums + row * pitch + column;
    const bool add = mode == WriteMode::add;
    PULLBACK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<T> start = broadcast(bias ? bias[row + r] : T{});
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        T* to = corner + r * pitch + v * lanes<T>;
        store(to, (add ? load(to) : start) + tile_sum[r][v]);
      }
    }
  }

  void compute(int64_t rows, int64_t columns) const {
    constexpr int max_rows = 6;
    if (rows <= few_rows) {
      return with_count<few_rows>(rows, [&]<int Rows>(Int<Rows>) {
        constexpr int vectors = std::min(Rows == 1 ? 8 : tile_sums / 3, max_tile_vectors);
        for (int64_t x = 0; x < columns; x += vectors * lanes<T>) {
          tile<Rows, vectors>(0, x);
        }
      });
    }
    constexpr int max_vectors = tile_sums / max_rows;
    for (int64_t x = 0; x < columns; x += max_vectors * lanes<T>) {
      with_count<max_vectors>(ceil_div(columns - x, lanes<T>), [&]<int Vectors>(Int<Vectors>) {
        each_row_tile<max_rows>(
            rows, [&]<int Rows>(int64_t row, Int<Rows>) { tile<Rows, Vectors>(row, x); });
      });
    }
  }

  const T *weight, *bias;
  int64_t weight_stride;
  const T* pixels;
  const int64_t* terms;
  int64_t term_count;
  T* sums;
  int64_t sums_pitch;
  WriteMode mode;
};

template <class T>
PULLBACK_INLINE void store_run(const T* sums, int64_t length, T* to, int64_t stride) {
  if (stride != 1 || length < lanes<T>) {
    for (int64_t i = 0; i < length; ++i) to[i * stride] = sums[i];
    return;
  }
  const int64_t last = length - lanes<T>;  // The last vector may overlap the one before.
  each_vector<T>(last, [=](int64_t i, auto) { store(to + i, load_once(sums + i)); });
  store(to + last, load(sums + last));
}

// ---- The weight's gradient ----

/// gradient[output, term] += the sum over the pixels of cotangent[output, pixel] * pixels[term,
/// pixel].
template <class T>
struct BandDotProducts {
  /// A tile that overhangs the last term repeats it, and drops those sums.
  template <int Rows, int Terms>
  [[gnu::noinline]] void tile(int64_t row, int64_t first_term) const {
    const T *g[Rows], *p[Terms];
    for (int r = 0; r < Rows; ++r) g[r] = cotangent + (row + r) * cotangent_pitch;
    for (int t = 0; t < Terms; ++t) p[t] = pixels + terms[std::min(first_term + t, term_count - 1)];

    constexpr int padded_sums = (Rows * Terms + lanes<T> - 1) / lanes<T> * lanes<T>;
    Vec<T> sums[padded_sums] = {};
    each_vector<T>(
        pixel_count, [&](int64_t x, auto count) __attribute__((always_inline)) {
          Vec<T> factors[Rows];
          PULLBACK_UNROLL
          for (int r = 0; r < Rows; ++r) factors[r] = load(g[r] + x, count);
          PULLBACK_UNROLL
          for (int t = 0; t < Terms; ++t) {
            const Vec<T> values = count < lanes<T> ? load(p[t] + x, count) : load_once(p[t] + x);
            PULLBACK_UNROLL
            for (int r = 0; r < Rows; ++r) sums[r * Terms + t] += factors[r] * values;
          }
        });

    T dots[padded_sums];
    PULLBACK_UNROLL
    for (int i = 0; i < padded_sums; i += lanes<T>) store(dots + i, horizontal_sums<T>(sums + i));
    const int64_t kept = std::min<int64_t>(Terms, term_count - first_term);
    for (int r = 0; r < Rows; ++r) {
      T* to = gradient + (row + r) * gradient_stride + first_term;
      if (Terms == 4 && kept == 4) {
        add_to<4>(to, dots + r * Terms);
      } else {
        for (int64_t t = 0; t < kept; ++t) to[t] += dots[r * Terms + t];
      }
    }
  }

  void compute(int64_t rows) const {
    // One row, as in a depthwise convolution, takes the nine taps of a 3x3 window at once.
    constexpr int one_row_terms = 9, tile_terms = 4, max_rows = vector_registers == 32 ? 4 : 3;
    if (rows == 1) {
      for (int64_t t = 0; t < term_count; t += one_row_terms) tile<1, one_row_terms>(0, t);
      return;
    }
    for (int64_t t = 0; t < term_count; t += tile_terms) {
      each_row_tile<max_rows>(
          rows, [&]<int Rows>(int64_t row, Int<Rows>) { tile<Rows, tile_terms>(row, t); });
    }
  }

  const T* cotangent;
  int64_t cotangent_pitch;
  const T* pixels;
  int64_t pixel_count;
  const int64_t* terms;
  int64_t term_count;
  T* gradient;
  int64_t gradient_stride;
};

double ns_per_band(const Band& band, int64_t terms, int64_t outputs) {
  const int64_t per_pixel = (terms + copy_cost) * (outputs + copy_cost);
  return ns_per_multiply_add * static_cast<double>(band.pixels() * per_pixel);
}

}  // namespace

template <class T>
void convolve_directly(const Pass& pass, const T* image, const T* weight, const T* bias,
                       T* result) {
  constexpr int64_t band_pixels = 512;  // Each weight is then used by many register tiles.
  const ChannelBlocks blocks(pass);
  const Bands bands = choose_bands<T>(pass, blocks, band_pixels, Sharing::allowed);
  const int64_t per_group = bands.count() * blocks.of_outputs;
  const double ns_per_task = ns_per_band(bands[0], pass.inputs * pass.taps(), blocks.max_outputs);

  parallel_for(pass.groups * per_group, ns_per_task, [&](int64_t begin, int64_t end) {
    UnfoldedBand<T> unfolded(pass, bands, blocks.max_inputs);
    const int64_t pitch = spread_pitch<T>(round_up(bands[0].pixels(), max_tile_vectors * lanes<T>));
    const Scratch<T> sums(blocks.max_outputs * pitch);
    std::vector<int64_t> slice_offsets;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / per_group;
      const Band band = bands[task % per_group / blocks.of_outputs];
      const Range outputs = nth_part(pass.outputs, blocks.of_outputs, task % blocks.of_outputs);
      const T* block_weight =
          weight + group * pass.weight_group_stride + outputs.begin * pass.weight_output_stride;

      // Where the tiles fit a band of the result exactly, they go straight there.
      const bool in_place = is_one_run(pass, band) && pass.x.result_stride == 1 &&
                            band.pixels() % lanes<T> == 0 && outputs.size() > few_rows;
      T* const first_channel = result + outputs.begin * pass.result_channel_stride;
      const int64_t corner = pass.result_offset(group, band.slices.begin) +
                             pass.y.result_offset(band.rows.begin) +
                             pass.x.result_offset(band.columns.begin);

      unfolded.move_to(group, band);
      for (int64_t block = 0; block < blocks.of_inputs; ++block) {
        const Range inputs = nth_part(pass.inputs, blocks.of_inputs, block);
        unfolded.unfold(image, inputs);
        const BandProduct<T> product{
            .weight = block_weight + inputs.begin * pass.weight_input_stride,
            .bias = bias ? bias + group * pass.outputs + outputs.begin : nullptr,
            .weight_stride = pass.weight_output_stride,
            .pixels = unfolded.data(),
            .terms = unfolded.terms(),
            .term_count = inputs.size() * pass.taps(),
            .sums = in_place ? first_channel + corner : sums,
            .sums_pitch = in_place ? pass.result_channel_stride : pitch,
            .mode = block == 0 ? WriteMode::overwrite : WriteMode::add};
        product.compute(outputs.size(), band.pixels());
      }

      if (in_place) continue;
      list_slice_offsets(pass, group, band, slice_offsets);
      for (int64_t o = 0; o < outputs.size(); ++o) {
        T* channel = first_channel + o * pass.result_channel_stride;
        each_run(pass, band, slice_offsets.data(), [&](int64_t pixel, int64_t at, int64_t length) {
          store_run<T>(sums + o * pitch + pixel, length, channel + at, pass.x.result_stride);
        });
      }
    }
  });
}

/// A task owns one block of the gradient. If there are few blocks, the bands are split into parts
/// too, each with a gradient of its own. The shapes alone decide that, and not the threads.
template <class T>
void weight_gradient_directly(const Pass& pass, const T* image, const T* cotangent, T* gradient,
                              Sharing sharing) {
  constexpr int64_t band_pixels = 768;  // Each band ends by summing across the lanes.
  constexpr int64_t wanted_tasks = 32;
  const ChannelBlocks blocks(pass);
  const Bands bands = choose_bands<T>(pass, blocks, band_pixels, sharing);
  const int64_t per_group = blocks.of_outputs * blocks.of_inputs,
                per_part = pass.groups * per_group;
  const int64_t parts = std::min(bands.count(), ceil_div(wanted_tasks, per_part));
  const int64_t size = pass.groups * pass.weight_group_stride;
  const double ns_per_task =
      static_cast<double>(ceil_div(bands.count(), parts)) *
      ns_per_band(bands[0], blocks.max_inputs * pass.taps(), blocks.max_outputs);

  const auto run_tasks = [&](T* partials, int64_t begin, int64_t end) {
    UnfoldedBand<T> unfolded(pass, bands, blocks.max_inputs);
    const int64_t pitch = spread_pitch<T>(bands[0].pixels() + bands.copies.margin);
    const Scratch<T> packed(blocks.max_outputs * pitch);
    std::vector<int64_t> slice_offsets;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / per_part, group = task % per_part / per_group;
      const Range outputs = nth_part(pass.outputs, blocks.of_outputs, task % blocks.of_outputs);
      const Range inputs =
          nth_part(pass.inputs, blocks.of_inputs, task % per_group / blocks.of_outputs);
      const int64_t terms = inputs.size() * pass.taps(), stride = pass.weight_output_stride;
      T* block = partials + part * size + group * pass.weight_group_stride +
                 outputs.begin * stride + inputs.begin * pass.taps();
      for (int64_t o = 0; o < outputs.size(); ++o) std::fill_n(block + o * stride, terms, T{});

      const Range own_bands = nth_part(bands.count(), parts, part);
      for (int64_t b = own_bands.begin; b < own_bands.end; ++b) {
        const Band band = bands[b];
        unfolded.move_to(group, band);
        unfolded.unfold(image, inputs);
        list_slice_offsets(pass, group, band, slice_offsets);
        for (int64_t o = outputs.begin; o < outputs.end; ++o) {
          const T* channel = cotangent + o * pass.result_channel_stride;
          T* to = packed + (o - outputs.begin) * pitch;
          each_run(pass, band, slice_offsets.data(),
                   [=](int64_t pixel, int64_t at, int64_t length) {
                     each_vector<T>(length, [=](int64_t i, auto count) {
                       store(to + pixel + i, load(channel + at + i, count));
                     });
                     for (int64_t i = 0; i < band.margin; i += lanes<T>)
                       store_zeros(to + pixel + length + i);
                   });
        }
        BandDotProducts<T>{packed,           pitch, unfolded.data(), band.pixels(),
                           unfolded.terms(), terms, block,           stride}
            .compute(outputs.size());
      }
    }
  };
  sum_partials(parts, size, gradient, [&](T* partials) {
    parallel_for(parts * per_part, ns_per_task,
                 [&](int64_t begin, int64_t end) { run_tasks(partials, begin, end); });
  });
}

template void convolve_directly(const Pass&, const float*, const float*, const float*, float*);
template void convolve_directly(const Pass&, const double*, const double*, const double*, double*);
template void weight_gradient_directly(const Pass&, const float*, const float*, float*, Sharing);
template void weight_gradient_directly(const Pass&, const double*, const double*, double*, Sharing);

}  // namespace pullback::cpu
