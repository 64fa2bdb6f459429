// Sampling and its adjoint: which engine runs, on which channels, and on which threads.
//
// The channels of an image are taken in blocks. A few go to AlongPoints where they lie; many go to
// AlongChannels, after a transpose if they are not side by side.
#include <optional>
#include <variant>

#include "backends/cpu/sampling/along_channels.h"
#include "backends/cpu/sampling/along_points.h"
#include "backends/cpu/sampling/ring_buffer.h"

namespace pullback::cpu {
namespace {

double nanoseconds_per_point(const Sampling& s, int64_t channels) {
  return std::pow(tap_count(s.filter), s.rank) * (0.6 + 0.05 * static_cast<double>(channels));
}

/// Calls `body(chunks)` on that many ranges of chunks, in parallel.
template <class T, class Body>
void each_range(const Sampling& s, int64_t parts, const Body& body) {
  const int64_t chunks = ceil_div(s.points, SamplingPlan<T>::chunk);
  parts = std::min(parts, chunks);
  parallel_each(parts, serial_nanoseconds,
                [&](int64_t part) { body(nth_part(chunks, parts, part)); });
}

/// Where a chunk's taps fall, and the layer of its first point.
struct Reach {
  Range layers;
  int64_t home;
};

template <class T>
std::vector<Reach> survey(const Sampling& s, const T* warp, int ways) {
  constexpr int64_t size = SamplingPlan<T>::chunk;
  std::vector<Reach> reaches(ceil_div(s.points, size));
  each_range<T>(s, ways, [&](Range chunks) {
    SamplingPlan<T> plan(s, false);
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      plan.make_layers(warp + chunk * size * s.rank, std::min(size, s.points - chunk * size));
      // A layer to spare, in case the compiler rounds a position differently here.
      reaches[chunk] = {{plan.layers.begin - 1, plan.layers.end + 1}, plan.layer[0]};
    }
  });
  return reaches;
}

/// The pixels that a Ring must hold to follow this warp, or 0 if a ring would save little.
template <class T>
int64_t ring_size(const Sampling& s, const std::vector<Reach>& reaches, int ways) {
  int64_t furthest = 0, layers = 0;
  for (const Reach& reach : reaches) {
    furthest = std::max(furthest, reach.layers.end);
    layers = std::max(layers, furthest - reach.layers.begin);
  }
  const int64_t size = round_up(layers * layer_size(s), Ring<T>::run) + Ring<T>::run;
  return 2 * size * ways <= pixels_of(s) ? size : 0;
}

/// Channels `first` onwards of one item. Planes are transposed on their way in and out: whole if
/// the block is `packed`, or else through a Ring of `ring` pixels.
struct Block {
  /// Into how many tasks to split the chunks. Each has a ring of its own to fill.
  int64_t parts(int ways) const { return ways == 1 || ring > 0 ? ways : 4 * ways; }

  bool along_channels, packed;
  int64_t ring, first, channels;
  int64_t image_offset, values_offset;  // of its first channel in the whole arrays
  const Reach* reaches;  // of the item's chunks, for a ring or for a splat on several threads
};

/// Calls `body(item, block, ways)` for the blocks of each item in turn. See `parallel_batch`.
template <class T, class Body>
void each_block(const Sampling& s, const T* warp, bool splats, const Body& body) {
  constexpr int64_t few = std::max(lanes<T> / 2 - 1, 4);
  const int64_t pixels = pixels_of(s);
  // A transpose pays unless most pixels go unread.
  const bool transposed = !s.channels_last && s.channels > few && 4 * s.points >= pixels;
  const bool wants_ring = transposed && pixels * s.channels * int64_t{sizeof(T)} >= 1 << 20;
  // Without a transpose, a block is as many planes as stay in the cache.
  const int64_t planes = std::clamp<int64_t>((1 << 19) / (pixels * int64_t{sizeof(T)}), 4, 8);
  const int64_t size = s.channels_last ? s.channels
                       : transposed    ? 256 / int64_t{sizeof(T)}
                                       : planes;
  const double nanoseconds = nanoseconds_per_point(s, s.channels) * static_cast<double>(s.points) +
                             0.1 * static_cast<double>(pixels * s.channels);
  parallel_batch(s.batch, 500 + nanoseconds, [&](int64_t item, int ways) {
    std::vector<Reach> reaches;
    if (wants_ring || (splats && ways > 1))
      reaches = survey(s, warp + item * s.points * s.rank, ways);
    const int64_t ring = wants_ring ? ring_size<T>(s, reaches, ways) : 0;
    for (int64_t first = 0; first < s.channels; first += size) {
      const int64_t channels = std::min(size, s.channels - first),
                    plane = item * s.channels + first;
      const bool many = channels > few;
      body(
          item,
          Block{many && (transposed || s.channels_last), many && transposed && ring == 0,
                many ? ring : 0, first, channels, plane * pixels, plane * s.points, reaches.data()},
          ways);
    }
  });
}

/// One thread's tools for the chunks of a block.
template <class T>
class Worker {
 public:
  using Plan = SamplingPlan<T>;

  Worker(const Sampling& s, const Block& block, const T* warp, bool with_slopes)
      : s_(s),
        block_(block),
        warp_(warp),
        pixel_stride_(s.channels_last || block.along_channels ? block.channels : 1),
        plan_(s, with_slopes),
        engine_(make_engine()),
        values_(block.along_channels && s.channels_last ? 0 : block.channels * Plan::pitch),
        dots_(with_slopes ? (plan_.taps + s.rank) * Plan::pitch : 0) {}

  const Plan& start(int64_t chunk) {
    first_ = chunk * Plan::chunk;
    plan_.make(warp_ + first_ * s_.rank, std::min<int64_t>(Plan::chunk, s_.points - first_),
               pixel_stride_);
    return plan_;
  }

  void sample(const T* image, T* all_values) {
    const Rows<T> out = chunk_of(all_values), values = is_direct() ? out : buffer();
    prefetch_next(out.data);
    image = within_reach(image);
    std::visit([&](const auto& engine) { engine.sample(image, values); }, engine_);
    if (!is_direct())
      move({values.data, values.stride}, block_.along_channels, out, s_.channels_last);
  }

  /// The chunk's values as the engine takes them.
  Rows<const T> fetch(const T* all_values) {
    const Rows<const T> in = chunk_of(all_values);
    prefetch_next(in.data);
    if (is_direct()) return in;
    const Rows<T> values = buffer();
    for (int64_t c = 0; !block_.along_channels && c < block_.channels; ++c)
      std::fill_n(values[c] + plan_.count, plan_.padded - plan_.count, T{});
    move(in, s_.channels_last, values, block_.along_channels);
    return {values.data, values.stride};
  }

  void splat(Rows<const T> values, T* image, Range layers) const {
    std::visit([&](const auto& engine) { engine.splat(values, image, layers); }, engine_);
  }

  /// The first block writes the slopes, and the others add to them.
  void slope(const T* image, Rows<const T> values, T* all_slopes) {
    const bool is_flat = s_.filter == Filter::nearest;  // every slope's weights are 0
    if (is_flat && block_.first > 0) return;
    T *dots = dots_, *slopes = dots + plan_.taps * Plan::pitch,
      *out = all_slopes + first_ * s_.rank;
    prefetch(out, Plan::chunk * s_.rank);
    if (!is_flat) {
      image = within_reach(image);
      std::visit([&](const auto& engine) { engine.dots(image, values, dots); }, engine_);
    }
    const bool add = block_.first > 0;
    if (add) transpose<T>(out, s_.rank, slopes, Plan::pitch, plan_.count, s_.rank);
    plan_.find_slopes(dots, slopes, add);
    transpose<T>(slopes, Plan::pitch, out, s_.rank, s_.rank, plan_.count);
  }

 private:
  using Engine = std::variant<AlongPoints<T>, AlongChannels<T>>;

  Engine make_engine() const {
    if (block_.along_channels)
      return AlongChannels<T>(plan_, block_.channels,
                              block_.ring > 0 ? block_.ring : pixels_of(s_));
    return AlongPoints<T>(plan_, block_.channels, s_.channels_last ? 1 : pixels_of(s_),
                          pixel_stride_);
  }

  const T* within_reach(const T* image) {
    if (block_.ring == 0) return image;
    if (!ring_) ring_.emplace(block_.ring, block_.channels, pixels_of(s_), Range{0, pixels_of(s_)});
    return ring_->read(image, plan_.layers.end * layer_size(s_));
  }

  template <class Element>
  Rows<Element> chunk_of(Element* all_values) const {
    Element* values = all_values + block_.values_offset;
    if (s_.channels_last) return {values + first_ * s_.channels, s_.channels};
    return {values + first_, s_.points};
  }
  Rows<T> buffer() const {
    return {values_, block_.along_channels ? block_.channels : Plan::pitch};
  }

  /// Whether the engine can work on the caller's values, without the buffer.
  bool is_direct() const {
    if (block_.along_channels) return s_.channels_last;
    return !s_.channels_last && plan_.count == plan_.padded;
  }

  /// Copies the chunk's values. Each side's rows are points or else channels.
  void move(Rows<const T> from, bool from_points, Rows<T> to, bool to_points) const {
    const int64_t rows = from_points ? plan_.count : block_.channels,
                  columns = from_points ? block_.channels : plan_.count;
    if (from_points != to_points)
      return transpose(from.data, from.stride, to.data, to.stride, rows, columns);
    for (int64_t r = 0; r < rows; ++r) std::copy_n(from[r], columns, to[r]);
  }

  /// The processor follows long streams by itself, but not these short bursts.
  void prefetch_next(const T* values) const {
    if (block_.along_channels) return;
    const int64_t size = Plan::chunk * block_.channels;
    if (s_.channels_last) return prefetch(values + size, size);
    for (int64_t c = 0; c < block_.channels; ++c)
      prefetch(values + c * s_.points + Plan::chunk, Plan::chunk);
  }

  const Sampling& s_;
  Block block_;
  const T* warp_;
  int64_t pixel_stride_, first_ = 0;
  Plan plan_;
  Engine engine_;
  Scratch<T> values_, dots_;
  std::optional<Ring<T>> ring_;
};

template <class T>
void sample(const Sample& k, int64_t item, const Block& block, int ways) {
  const Sampling& s = k.sampling;
  const int64_t pixels = pixels_of(s);
  const T* image = as<T>(k.image) + block.image_offset;
  const Scratch<T> packed(block.packed ? pixels * block.channels : 0);
  if (block.packed)
    parallel_transpose<T>(image, pixels, packed, block.channels, block.channels, pixels);
  each_range<T>(s, block.parts(ways), [&](Range chunks) {
    Worker<T> worker(s, block, as<T>(k.warp) + item * s.points * s.rank, false);
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      worker.start(chunk);
      worker.sample(block.packed ? packed : image, as<T>(k.values));
    }
  });
}

// Each task owns a slab of the image's layers. It takes, in order, the chunks that reach its slab,
// and adds only to that. So every pixel is summed in one order, however many slabs there are.
template <class T>
void adjoint(const SampleAdjoint& k, int64_t item, const Block& block, int ways) {
  const Sampling& s = k.sampling;
  const int64_t pixels = pixels_of(s), layers = s.size[s.rank - 1], area = layer_size(s),
                channels = block.channels;
  const T* warp = as<T>(k.warp) + item * s.points * s.rank;
  const T* image = k.warp_grad ? as<T>(k.image) + block.image_offset : nullptr;
  T* slopes = k.warp_grad ? as<T>(k.warp_grad) + item * s.points * s.rank : nullptr;
  T* result = k.image_grad ? as<T>(k.image_grad) + block.image_offset : nullptr;

  // Until the splat is transposed into it, the result's memory can hold the transposed image.
  const Scratch<T> scratch(block.packed ? pixels * channels : 0);
  T* sums = block.packed ? scratch : result;
  if (block.packed && image && s.filter != Filter::nearest) {
    T* packed = result ? result : scratch;
    parallel_transpose(image, pixels, packed, channels, channels, pixels);
    image = packed;
  }

  if (!result) {
    return each_range<T>(s, block.parts(ways), [&](Range chunks) {
      Worker<T> worker(s, block, warp, true);
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        worker.start(chunk);
        worker.slope(image, worker.fetch(as<T>(k.values)), slopes);
      }
    });
  }

  const int64_t slabs = std::min<int64_t>(ways, layers);
  parallel_each(slabs, serial_nanoseconds, [&](int64_t slab) {
    const Range mine = nth_part(layers, slabs, slab);
    // Layers are cleared as they are first reached, so that they are still in the cache.
    int64_t cleared = mine.begin;
    std::optional<Ring<T>> ring;
    if (block.ring > 0)
      ring.emplace(block.ring, channels, pixels, Range{mine.begin * area, mine.end * area});
    const auto clear_up_to = [&](int64_t layer) {
      const int64_t planes = s.channels_last || block.packed ? 1 : channels;
      const int64_t size = area * channels / planes, end = std::clamp(layer, cleared, mine.end);
      if (ring) return ring->clear(result, end * area);
      for (int64_t c = 0; c < planes; ++c)
        std::fill_n(sums + c * pixels + cleared * size, (end - cleared) * size, T{});
      cleared = end;
      return sums;
    };
    Worker<T> worker(s, block, warp, slopes != nullptr);
    for (int64_t chunk = 0; chunk * SamplingPlan<T>::chunk < s.points; ++chunk) {
      const Reach reach = slabs > 1 ? block.reaches[chunk] : Reach{mine, 0};
      if (reach.layers.end <= mine.begin || reach.layers.begin >= mine.end) continue;
      T* target = clear_up_to(worker.start(chunk).layers.end);
      const Rows<const T> values = worker.fetch(as<T>(k.values));
      if (slopes && reach.home >= mine.begin && reach.home < mine.end)
        worker.slope(image, values, slopes);
      worker.splat(values, target, mine);
    }
    clear_up_to(layers);
    if (ring) ring->drain(result);
  });
  if (block.packed) parallel_transpose(sums, channels, result, pixels, pixels, channels);
}

}  // namespace

void run(const Sample& k) {
  with_float(k.sampling.dtype, [&]<class T>(T) {
    each_block(k.sampling, as<T>(k.warp), false, [&](int64_t item, const Block& block, int ways) {
      sample<T>(k, item, block, ways);
    });
  });
}

void run(const SampleAdjoint& k) {
  with_float(k.sampling.dtype, [&]<class T>(T) {
    each_block(
        k.sampling, as<T>(k.warp), k.image_grad != nullptr,
        [&](int64_t item, const Block& block, int ways) { adjoint<T>(k, item, block, ways); });
  });
}

}  // namespace pullback::cpu
