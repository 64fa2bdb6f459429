// Convolution by the direct method: result = weight * unfolded image, as a matrix product with
// vectors along the pixels of a band.
#include "backends/cpu/conv/unfolded.h"

namespace pullback::cpu {
namespace {

/// The sums of a register tile take three quarters of the vector registers.
constexpr int tile_sums = vector_registers * 3 / 4;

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
        constexpr int vectors = Rows == 1 ? max_tile_vectors : tile_sums / few_rows;
        for (int64_t x = 0; x < columns; x += vectors * lanes<T>) tile<Rows, vectors>(0, x);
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

template void convolve_directly(const Pass&, const float*, const float*, const float*, float*);
template void convolve_directly(const Pass&, const double*, const double*, const double*, double*);

}  // namespace pullback::cpu
