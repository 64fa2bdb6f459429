// Sampling and its gradients: the loops over batch items, blocks of channels and chunks of points,
// and how threads share them. strategy.h has an overview of this folder.
#include "backends/cpu/sampling/chunk_sampler.h"

namespace pullback::cpu {
namespace {

/// The rough time of one batch item, from which `parallel_batch` decides whether to use threads.
double item_nanoseconds(const Sampling& s) {
  constexpr double set_up = 500, per_tap = 0.6, per_tap_and_channel = 0.05, per_element = 0.1;
  const double taps = std::pow(tap_count(s.filter), s.rank) * static_cast<double>(s.points);
  return set_up + taps * (per_tap + per_tap_and_channel * static_cast<double>(s.channels)) +
         per_element * static_cast<double>(pixel_count(s) * s.channels);
}

/// Calls `body(block, footprints, threads)` for each block of each batch item. An item's blocks run
/// in order, and the body may share its work among that many threads.
template <class T, class Body>
void for_each_block(const Sampling& s, const T* warp, const Body& body) {
  parallel_batch(s.batch, item_nanoseconds(s), [&](int64_t item, int threads) {
    Footprints<T> footprints(s, warp + item * s.points * s.rank, threads);
    for (int64_t first = 0; first < s.channels;) {
      const BlockPlan plan = choose_strategy(s, s.channels - first, footprints, threads);
      body(Block{plan, item, first}, footprints, threads);
      first += plan.channels;
    }
  });
}

/// Starts each chunk and calls `body(sampler)`, in parallel. The body may write only to the chunk's
/// own points.
template <class T, class Body>
void for_each_chunk(const Sampling& s, const Block& block, const T* warp, bool with_warp_grad,
                    int threads, const Body& body) {
  // Several tasks for each thread even out the load, unless each task has a ring buffer to fill.
  constexpr int tasks_per_thread = 4;
  const bool one_task_each = threads == 1 || block.strategy == Strategy::channels_through_ring;
  parallel_chunks(s, one_task_each ? threads : tasks_per_thread * threads, [&](Range chunks) {
    ChunkSampler<T> sampler(s, block, warp, with_warp_grad);
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      sampler.start(chunk);
      body(sampler);
    }
  });
}

template <class T>
void sample_block(const Sample& k, const Block& block, int threads) {
  const Sampling& s = k.sampling;
  const int64_t pixels = pixel_count(s), channels = block.channels;
  const bool transposes = block.strategy == Strategy::channels_transposed;
  const T* image = as<T>(k.image) + block.image_offset(s);
  const Scratch<T> transposed(transposes ? pixels * channels : 0);
  if (transposes) {
    parallel_transpose<T>(image, pixels, transposed, channels, channels, pixels);
    image = transposed;
  }
  for_each_chunk(s, block, as<T>(k.warp), /*with_warp_grad=*/false, threads,
                 [&](ChunkSampler<T>& sampler) { sampler.sample(image, as<T>(k.values)); });
}

/// The layers of the image's gradient that one thread owns. Each is zeroed just before the first
/// chunk adds to it, so that it is still in the cache then.
template <class T>
class OwnedLayers {
 public:
  OwnedLayers(const Sampling& s, const Block& block, T* sums, Range layers)
      : sums_(sums),
        layers_(layers),
        zeroed_end_(layers.begin),
        pixels_(pixel_count(s)),
        layer_pixels_(layer_size(s)),
        planes_(s.channels_last || block.runs_along_channels() ? 1 : block.channels),
        layer_elements_(layer_pixels_ * block.channels / planes_) {
    if (block.strategy != Strategy::channels_through_ring) return;
    const Range owned_pixels{layers.begin * layer_pixels_, layers.end * layer_pixels_};
    ring_.emplace(block.ring_pixels, block.channels, pixels_, owned_pixels);
  }

  /// Makes the layers before `layer` ready to be added to, and gives the memory that holds them.
  T* zero_up_to(int64_t layer) {
    const int64_t end = std::clamp(layer, zeroed_end_, layers_.end);
    if (ring_) return ring_->zero_up_to(sums_, end * layer_pixels_);
    for (int64_t plane = 0; plane < planes_; ++plane) {
      std::fill_n(sums_ + plane * pixels_ + zeroed_end_ * layer_elements_,
                  (end - zeroed_end_) * layer_elements_, T{});
    }
    zeroed_end_ = end;
    return sums_;
  }

  /// Zeroes the layers that no chunk touched, and writes out what the ring buffer still holds.
  void finish() {
    zero_up_to(layers_.end);
    if (ring_) ring_->flush(sums_);
  }

 private:
  T* sums_;
  Range layers_;
  int64_t zeroed_end_, pixels_, layer_pixels_;
  int64_t planes_, layer_elements_;  // with channels side by side, `sums_` counts as one plane
  std::optional<RingBuffer<T>> ring_;
};

/// Splats the values into `sums`, and computes the warp's gradient on the way if that is wanted.
///
/// Two points may add to one pixel, so the threads share out the image's layers, not the points.
/// Each goes through the chunks in order, skips those that miss its layers, and adds only to its
/// own. So every pixel is summed in the same order for any number of threads.
template <class T>
void splat_block(const SampleAdjoint& k, const Block& block, const T* image, T* sums,
                 Footprints<T>& footprints, int threads) {
  const Sampling& s = k.sampling;
  const int64_t layers = s.size[s.rank - 1], tasks = std::min<int64_t>(threads, layers);
  const Footprint* footprint_of = tasks > 1 ? footprints.all().data() : nullptr;
  parallel_each(tasks, serial_nanoseconds, [&](int64_t task) {
    const Range mine = nth_part(layers, tasks, task);
    OwnedLayers<T> owned(s, block, sums, mine);
    ChunkSampler<T> sampler(s, block, as<T>(k.warp), k.warp_grad != nullptr);
    for (int64_t chunk = 0, chunks = chunk_count(s); chunk < chunks; ++chunk) {
      const auto [touched, first_layer] = tasks > 1 ? footprint_of[chunk] : Footprint{mine, 0};
      if (touched.end <= mine.begin || touched.begin >= mine.end) continue;
      T* target = owned.zero_up_to(sampler.start(chunk).layers.end);
      const Rows<const T> values = sampler.load_values(as<T>(k.values));
      // Several threads may see a chunk. Its warp gradient falls to the owner of its first layer.
      if (k.warp_grad && first_layer >= mine.begin && first_layer < mine.end) {
        sampler.warp_gradient(image, values, as<T>(k.warp_grad));
      }
      sampler.splat(values, target, mine);
    }
    owned.finish();
  });
}

template <class T>
void adjoint_block(const SampleAdjoint& k, const Block& block, Footprints<T>& footprints,
                   int threads) {
  const Sampling& s = k.sampling;
  const int64_t pixels = pixel_count(s), channels = block.channels;
  const bool transposes = block.strategy == Strategy::channels_transposed;
  const T* image = k.warp_grad ? as<T>(k.image) + block.image_offset(s) : nullptr;
  T* image_grad = k.image_grad ? as<T>(k.image_grad) + block.image_offset(s) : nullptr;

  // A splat needs the scratch memory for its sums. The transposed image then borrows the memory of
  // `image_grad`, which is not written until the end.
  const Scratch<T> scratch(transposes ? pixels * channels : 0);
  if (transposes && image && s.filter != Filter::nearest) {
    T* transposed = image_grad ? image_grad : scratch;
    parallel_transpose(image, pixels, transposed, channels, channels, pixels);
    image = transposed;
  }

  if (!image_grad) {
    for_each_chunk(s, block, as<T>(k.warp), /*with_warp_grad=*/true, threads,
                   [&](ChunkSampler<T>& sampler) {
                     const Rows<const T> values = sampler.load_values(as<T>(k.values));
                     sampler.warp_gradient(image, values, as<T>(k.warp_grad));
                   });
  } else if (transposes) {
    splat_block<T>(k, block, image, scratch, footprints, threads);
    parallel_transpose<T>(scratch, channels, image_grad, pixels, pixels, channels);
  } else {
    splat_block(k, block, image, image_grad, footprints, threads);
  }
}

}  // namespace

void run(const Sample& k) {
  with_float(k.sampling.dtype, [&]<class T>(T) {
    for_each_block(k.sampling, as<T>(k.warp), [&](const Block& block, Footprints<T>&, int threads) {
      sample_block<T>(k, block, threads);
    });
  });
}

void run(const SampleAdjoint& k) {
  with_float(k.sampling.dtype, [&]<class T>(T) {
    for_each_block(k.sampling, as<T>(k.warp),
                   [&](const Block& block, Footprints<T>& footprints, int threads) {
                     adjoint_block(k, block, footprints, threads);
                   });
  });
}

}  // namespace pullback::cpu
