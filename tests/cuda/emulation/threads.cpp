// Runs a block's threads one at a time, as fibers (coroutines with their own stacks).
//
// A thread runs until it ends or waits. A warp runs until all its threads have ended or reached a
// barrier, and only then does the next start, which best exposes a missing barrier.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

#include "tests/cuda/emulation/machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char (*emulated_block_memory)[];

namespace emulation {
namespace {

using boost::context::fiber;

constexpr int warp_size = 32;

/// A fiber that runs threads, one after another, until one of them waits and so keeps its stack.
struct Worker {
  fiber self, scheduler;
};

enum class State { not_started, ready, at_barrier, at_exchange, done };

struct Thread {
  State state;
  Worker* worker;
  unsigned payload;  // the source line of its barrier, or its value in a shuffle or vote
};

class Block {
 public:
  void run(const std::function<void()>& body, Order order) {
    const bool reversed = order == Order::backward;
    body_ = &body;
    step_ = reversed ? -1 : 1;
    const int size = static_cast<int>(blockDim.x), warps = (size + warp_size - 1) / warp_size;
    threads_.assign(size, {State::not_started, nullptr, 0});
    while (true) {
      for (int i = 0; i < warps; ++i) {
        const int first = (reversed ? warps - 1 - i : i) * warp_size;
        run_warp(first, std::min(first + warp_size, size));
      }
      if (all_are(State::done, 0, size)) return;
      const auto same_line = [&](const Thread& t) { return t.payload == threads_[0].payload; };
      require(all_are(State::at_barrier, 0, size) &&
                  std::all_of(threads_.begin(), threads_.end(), same_line),
              "not every thread of a block reached the same __syncthreads");
      for (Thread& thread : threads_) thread.state = State::ready;
    }
  }

  void wait(State state, unsigned payload) {
    Thread& thread = threads_[threadIdx.x];
    thread.state = state;
    thread.payload = payload;
    yield(*thread.worker);
  }

  unsigned exchanged[warp_size];

 private:
  bool all_are(State state, int first, int end) const {
    return std::all_of(threads_.begin() + first, threads_.begin() + end,
                       [&](const Thread& thread) { return thread.state == state; });
  }

  bool next_is_in_warp() const { return next_ >= first_ && next_ < end_; }

  void run_warp(int first, int end) {
    first_ = first;
    end_ = end;
    while (true) {
      for (next_ = step_ > 0 ? first : end - 1; next_is_in_warp();) {
        const Thread& thread = threads_[next_];
        if (thread.state == State::not_started) {
          switch_to(idle_worker());
          continue;
        }
        threadIdx.x = next_;
        next_ += step_;
        if (thread.state == State::ready) switch_to(*thread.worker);
      }
      const auto waiting = std::count_if(threads_.begin() + first, threads_.begin() + end,
                                         [](auto& t) { return t.state == State::at_exchange; });
      if (waiting == 0) return;
      require(waiting == warp_size, "not every lane of a warp reached a shuffle or vote");
      for (int lane = 0; lane < warp_size; ++lane) {
        exchanged[lane] = threads_[first + lane].payload;
        threads_[first + lane].state = State::ready;
      }
    }
  }

  Worker& idle_worker() {
    if (idle_.empty()) {
      auto* worker = workers_.emplace_back(new Worker);
      // Stacks that all began at one offset in a page would compete for the same few cache lines.
      constexpr size_t stack_bytes = 1 << 17;
      boost::context::protected_fixedsize_stack stacks(stack_bytes);
      const boost::context::stack_context stack = stacks.allocate();
      const size_t stagger = workers_.size() % 16 * 256;
      const boost::context::preallocated memory(static_cast<char*>(stack.sp) - stagger,
                                                stack.size - stagger, stack);
      worker->self =
          fiber(std::allocator_arg, memory, stacks, [this, worker](fiber&& scheduler) -> fiber {
            worker->scheduler = std::move(scheduler);
            while (true) run_threads(*worker);
          });
      return *worker;
    }
    Worker* worker = idle_.back();
    idle_.pop_back();
    return *worker;
  }

  void run_threads(Worker& worker) {
    while (next_is_in_warp() && threads_[next_].state == State::not_started) {
      threadIdx.x = next_;
      Thread& thread = threads_[next_];
      next_ += step_;
      thread.worker = &worker;
      (*body_)();
      thread.state = State::done;
    }
    idle_.push_back(&worker);
    yield(worker);
  }

  static void switch_to(Worker& worker) { worker.self = std::move(worker.self).resume(); }
  static void yield(Worker& worker) { worker.scheduler = std::move(worker.scheduler).resume(); }

  const std::function<void()>* body_;
  std::vector<Thread> threads_;
  std::vector<Worker*> workers_, idle_;  // a worker that a Fault left waiting is never reused
  int first_, end_, next_, step_;        // the running warp's threads, the next to run, and 1 or -1
};

Block& block = *new Block;  // never destroyed, since its fibers never end

/// The end of shared memory, which is followed by inaccessible guard pages.
unsigned char* shared_end() {
  static unsigned char* const end = [] {
    const size_t region_bytes = 2 * size_t{1 << 16};
    void* mapping = mmap(nullptr, 2 * region_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping != MAP_FAILED && mprotect(mapping, region_bytes, PROT_READ | PROT_WRITE) == 0,
            "the emulation has no room for shared memory");
    return static_cast<unsigned char*>(mapping) + region_bytes;
  }();
  return end;
}

}  // namespace

const unsigned* warp_exchange(unsigned mask, unsigned value) {
  // Only whole warps are emulated. Any other mask gives the lane a barrier of its own: a Fault.
  const bool whole_warp = mask == ~0U;
  block.wait(whole_warp ? State::at_exchange : State::at_barrier,
             whole_warp ? value : ~threadIdx.x);
  return block.exchanged;
}

void count_atomic(const void* at) {
  const bool is_shared = at >= static_cast<void*>(emulated_block_memory) && at < shared_end();
  if (!is_shared) ++counts.atomics;
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread, Order order) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const size_t bytes = (config.dynamicSmemBytes + 15) / 16 * 16, margin = 256;
  unsigned char* shared = shared_end() - bytes;
  emulated_block_memory = reinterpret_cast<unsigned char(*)[]>(shared);
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = order == Order::backward ? gridDim.x - 1 - i : i;
    std::memset(shared - margin, poison, margin + bytes);
    block.run(thread, order);
    require(std::count(shared - margin, shared, poison) == margin,
            "a kernel wrote before the start of shared memory");
  }
}

}  // namespace emulation

void __syncthreads(int line) { emulation::block.wait(emulation::State::at_barrier, line); }
