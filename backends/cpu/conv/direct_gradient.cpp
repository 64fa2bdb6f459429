// The weight's gradient by the direct method: cotangent * (unfolded image)^T, as dot products with
// vectors along the pixels of a band.
#include "backends/cpu/conv/unfolded.h"

namespace pullback::cpu {
namespace {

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
      const T* from = dots + int64_t{r} * Terms;
      T* to = gradient + (row + r) * gradient_stride + first_term;
      if (Terms == 4 && kept == 4) {
        add_to<4>(to, from);
      } else {
        for (int64_t t = 0; t < kept; ++t) to[t] += from[t];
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

}  // namespace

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

template void weight_gradient_directly(const Pass&, const float*, const float*, float*, Sharing);
template void weight_gradient_directly(const Pass&, const double*, const double*, double*, Sharing);

}  // namespace pullback::cpu
