// Streams, events and graph capture.
//
// Work is queued, and runs as late as it may: only when the host waits for it, or for something
// that follows it. So an order that the back end has not asked for shows as a wrong result.
#include <deque>
#include <memory>
#include <utility>

#include "tests/cuda/emulation/machine.h"

struct CUstream_st {
  int device;
  std::deque<std::function<void()>> queue;
  int64_t started = 0;  // how many pieces of work have left the queue

  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  std::vector<std::function<void()>> graph;

  int64_t end() const { return started + std::ssize(queue); }
};

/// The first `end` pieces of work of a stream.
struct CUevent_st {
  int device;
  CUstream_st* stream = nullptr;
  int64_t end = 0;

  bool is_complete() const { return stream == nullptr || stream->started >= end; }
};

namespace emulation {
namespace {

/// The first `device_count` are the default streams. Never destroyed, as a tensor may be freed
/// later.
std::deque<CUstream_st>& streams = *new std::deque<CUstream_st>{{0}, {1}};
static_assert(device_count == 2);

CUstream_st& stream_of(cudaStream_t handle, int device) {
  if (handle == reinterpret_cast<cudaStream_t>(1)) return streams[device];  // NOLINT
  for (CUstream_st& stream : streams) {
    if (&stream == handle) return stream;
  }
  throw Fault("that is not a stream");
}

CUstream_st& stream_of(std::intptr_t handle) {
  return stream_of(reinterpret_cast<cudaStream_t>(handle), 0);  // NOLINT(performance-no-int-to-ptr)
}

CUstream_st& local_stream(cudaStream_t handle) {
  CUstream_st& stream = stream_of(handle, current_device());
  require(stream.device == current_device(), "a stream belongs to another device");
  return stream;
}

void run_until(CUstream_st& stream, int64_t end) {
  while (stream.started < end) {
    const std::function<void()> work = std::move(stream.queue.front());
    stream.queue.pop_front();
    ++stream.started;
    work();
  }
}

void refuse_in_capture(CUstream_st& stream) {
  if (stream.capture == cudaStreamCaptureStatusNone) return;
  stream.capture = cudaStreamCaptureStatusInvalidated;
  throw Fault("operation not permitted when stream is capturing");
}

}  // namespace

void refuse_in_any_capture() {
  for (CUstream_st& stream : streams) refuse_in_capture(stream);
}

void enqueue(cudaStream_t handle, std::function<void()> work) {
  // As on a GPU, the host can run only so far ahead.
  constexpr int64_t max_queued = 4096;
  CUstream_st& stream = local_stream(handle);
  if (stream.capture != cudaStreamCaptureStatusNone) return stream.graph.push_back(std::move(work));
  stream.queue.push_back(std::move(work));
  run_until(stream, stream.end() - max_queued);
}

void wait_for_stream(cudaStream_t handle) {
  CUstream_st& stream = local_stream(handle);
  refuse_in_capture(stream);
  if (!stream.queue.empty()) ++counts.waits;
  run_until(stream, stream.end());
}

void wait_for_device() {
  refuse_in_any_capture();
  bool has_waited = false;
  for (CUstream_st& stream : streams) {
    if (stream.device != current_device()) continue;
    has_waited |= !stream.queue.empty();
    run_until(stream, stream.end());
  }
  if (has_waited) ++counts.waits;
}

}  // namespace emulation

using namespace emulation;

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return api_call([&] { wait_for_stream(stream); });
}

cudaError_t cudaDeviceSynchronize() { return api_call(wait_for_device); }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return api_call([&] { *status = stream_of(stream, current_device()).capture; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return api_call([&] {
    require(event->stream != nullptr,
            "waiting for an event that was never recorded orders nothing");
    refuse_in_capture(local_stream(stream));
    enqueue(stream, [recorded = *event] { run_until(*recorded.stream, recorded.end); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return api_call([&] { *event = new CUevent_st{current_device()}; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return api_call([&] {
    CUstream_st& stream = local_stream(handle);
    require(event->device == stream.device, "an event belongs to another device");
    refuse_in_capture(stream);
    *event = {stream.device, &stream, stream.end()};
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  bool is_complete = false;
  const cudaError_t status = api_call([&] {
    refuse_in_any_capture();
    is_complete = event->is_complete();
  });
  return status == cudaSuccess && !is_complete ? cudaErrorNotReady : status;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return api_call([&] {
    refuse_in_any_capture();
    if (event->is_complete()) return;
    ++counts.waits;
    run_until(*event->stream, event->end);
  });
}

std::intptr_t emulated_stream(int device) {
  return reinterpret_cast<std::intptr_t>(&streams.emplace_back(CUstream_st{device}));
}

int64_t emulated_queue_length(std::intptr_t stream) { return std::ssize(stream_of(stream).queue); }

void emulated_advance(std::intptr_t stream) {
  run_until(stream_of(stream), stream_of(stream).end());
}

void emulated_begin_capture(std::intptr_t stream) {
  stream_of(stream).graph.clear();
  stream_of(stream).capture = cudaStreamCaptureStatusActive;
}

bool emulated_end_capture(std::intptr_t stream) {
  return std::exchange(stream_of(stream).capture, cudaStreamCaptureStatusNone) ==
         cudaStreamCaptureStatusActive;
}

void emulated_replay(std::intptr_t handle) {
  CUstream_st& stream = stream_of(handle);
  stream.queue.insert(stream.queue.end(), stream.graph.begin(), stream.graph.end());
}
