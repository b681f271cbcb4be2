// mxpred for C++17: ownership, exceptions, futures and lambdas over mxpred.h, and co_await under C++20.
//
// Without exceptions, a call that would throw gives an empty result instead, and take_error() tells why.
//
// SPDX-License-Identifier: Apache-2.0
#ifndef MXPRED_HPP_
#define MXPRED_HPP_

#include <chrono>
#include <cstdint>
#include <exception>
#include <future>
#include <iterator>
#include <limits>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__cpp_impl_coroutine) && __has_include(<coroutine>)
#include <coroutine>
#define MXPRED_HAS_COROUTINES 1
#endif

#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
#define MXPRED_HAS_EXCEPTIONS 1
#endif

#include "mxpred.h"

namespace mxpred {
#ifndef MXPRED_HAS_EXCEPTIONS
// Other names for the linker, so that one program can have files of both kinds.
inline namespace without_exceptions {
#endif

/// What every failed call throws.
class Error : public std::runtime_error {
 public:
  Error(MXPRED_ERROR code, const std::string &message) : std::runtime_error(message), code_(code) {}
  /// This thread's last failure.
  static Error last() { return {static_cast<MXPRED_ERROR>(MXPredGetLastErrorCode()), MXGetLastError()}; }
  MXPRED_ERROR code() const noexcept { return code_; }

 private:
  MXPRED_ERROR code_;
};

#ifdef MXPRED_HAS_EXCEPTIONS
/// What a callback is told. It is false on success.
using Failure = std::exception_ptr;

namespace detail {
inline void fail(const Error &error) { throw error; }
inline Failure last_failure() { return std::make_exception_ptr(Error::last()); }
inline void raise(const Failure &failure) {
  if (failure) std::rethrow_exception(failure);
}

template <class T, class Compute>
void fulfil(std::promise<T> &promise, Compute compute) {
  try {
    promise.set_value(compute());
  } catch (...) {
    promise.set_exception(std::current_exception());
  }
}
}  // namespace detail
#else
using Failure = std::optional<Error>;

namespace detail {
inline thread_local Failure first_failure;
inline void fail(const Error &error) {
  if (!first_failure) first_failure = error;
}
inline Failure last_failure() { return Error::last(); }
inline void raise(const Failure &failure) {
  if (failure) fail(*failure);
}

/// The failure is for the future's reader, who sees an empty result, and not for the library's thread.
template <class T, class Compute>
void fulfil(std::promise<T> &promise, Compute compute) {
  promise.set_value(compute());
  first_failure.reset();
}
}  // namespace detail

/// This thread's first failure since the last call of this function, if there was one.
inline Failure take_error() { return std::exchange(detail::first_failure, std::nullopt); }
#endif

namespace detail {
inline bool succeeded(int status) {
  if (status != 0) fail(Error::last());
  return status == 0;
}
}  // namespace detail

/// Throws if a C function failed.
inline void check(int status) { detail::succeeded(status); }

/// The type flag of an element type. Specialise it to use a half-precision type of your own.
template <class T> inline constexpr int dtype_of = MXPRED_DTYPE_AUTO;
template <> inline constexpr int dtype_of<float> = MXPRED_DTYPE_F32;
template <> inline constexpr int dtype_of<double> = MXPRED_DTYPE_F64;
template <> inline constexpr int dtype_of<std::uint8_t> = MXPRED_DTYPE_U8;
template <> inline constexpr int dtype_of<std::int8_t> = MXPRED_DTYPE_I8;
template <> inline constexpr int dtype_of<std::int32_t> = MXPRED_DTYPE_I32;
template <> inline constexpr int dtype_of<std::int64_t> = MXPRED_DTYPE_I64;

/// An input or an output.
struct TensorInfo {
  std::string name;
  std::vector<std::uint32_t> shape;
  int dtype = MXPRED_DTYPE_AUTO;

  std::size_t size() const noexcept {
    std::size_t count = 1;
    for (std::uint32_t length : shape) count *= length;
    return count;
  }
};

/// As MXPredOptions: what is 0 or empty has its default.
struct Options {
  int dev_type = MXPRED_DEVICE_CPU;
  int dev_id = 0;
  std::uint32_t num_threads = 0;
  std::uint32_t queue_depth = 0;
  MXPRED_PRECISION precision = MXPRED_PRECISION_DEFAULT;
  MXPRED_CPU_ISA cpu_isa = MXPRED_CPU_ISA_DEFAULT;
  std::string cache_dir;
  std::vector<std::string> output_keys;
  std::vector<std::uint32_t> lazy_outputs;
  MXPRED_ALGORITHMS algorithms = MXPRED_ALGORITHMS_DEFAULT;
  bool true_box_count = false;
  std::uint64_t seed = 0;
  MXPRED_QUANTIZE quantize = MXPRED_QUANTIZE_DEFAULT;
  MXPRED_CPU_INT8 cpu_int8 = MXPRED_CPU_INT8_DEFAULT;
  std::uint32_t max_batch = 0;
  std::uint32_t parallel_runs = 0;
  std::uint64_t max_delay_us = 0;
  std::uint64_t cache_limit_mb = 0;
};

struct RunTime {
  std::chrono::duration<double, std::micro> queued, compute;
};

inline std::string version() { return MXPredGetVersion(); }

namespace detail {

/// Calls a C function whose last parameter receives a T.
template <class T, class Function, class... Arguments>
T ask(Function function, Arguments... arguments) {
  T answer{};
  check(function(arguments..., &answer));
  return answer;
}

inline TensorInfo copy(const MXPredTensorInfo &info) {
  if (!info.name) return {};
  return {info.name, {info.shape, info.shape + info.ndim}, info.dtype};
}

/// Booleans travel as bytes. There is no name if asking for `info` has failed.
template <class T>
bool has_type(const MXPredTensorInfo &info) {
  static_assert(dtype_of<T> != MXPRED_DTYPE_AUTO, "this is not an element type: see mxpred::dtype_of");
  if (!info.name) return false;
  if (info.dtype == dtype_of<T> || (info.dtype == MXPRED_DTYPE_BOOL && dtype_of<T> == MXPRED_DTYPE_U8)) return true;
  fail({MXPRED_ERROR_INVALID_ARGUMENT, std::string(info.name) + " has the type flag " + std::to_string(info.dtype) +
                                           ", not " + std::to_string(dtype_of<T>)});
  return false;
}

inline bool fits_one_copy(std::uint64_t size) {
  if (size <= (std::numeric_limits<std::uint32_t>::max)()) return true;
  fail({MXPRED_ERROR_LIMIT_EXCEEDED, std::to_string(size) + " elements are too many for one copy"});
  return false;
}

inline std::string text(const char *lent) { return lent ? lent : ""; }

/// A limit as the C functions take it.
template <class Rep, class Period>
std::int64_t timeout_us(std::chrono::duration<Rep, Period> limit) {
  const double us = std::chrono::duration<double, std::micro>(limit).count();
  return us <= 0 ? 0 : us < 9e18 ? static_cast<std::int64_t>(us) + 1 : -1;
}

template <class Function>
RunTime run_time(Function function, void *handle) {
  double queued = 0, compute = 0;
  check(function(handle, &queued, &compute));
  return {decltype(RunTime::queued)(queued), decltype(RunTime::compute)(compute)};
}

}  // namespace detail

inline std::vector<MXPredDeviceInfo> devices() {
  std::vector<MXPredDeviceInfo> found(detail::ask<std::uint32_t>(MXPredGetDeviceCount));
  for (std::uint32_t i = 0; i < found.size(); ++i) check(MXPredGetDeviceInfo(i, &found[i]));
  return found;
}

/// Records the steps of the predictors that it is given to.
class Profiler {
 public:
  Profiler() : handle_(detail::ask<MXPredProfilerHandle>(MXPredProfilerCreate), MXPredProfilerFree) {}
  MXPredProfilerHandle handle() const noexcept { return handle_.get(); }
  std::string table() const { return detail::text(detail::ask<const char *>(MXPredProfilerGetTable, handle())); }
  std::string chrome_trace() const { return detail::text(detail::ask<const char *>(MXPredProfilerGetTrace, handle())); }

 private:
  std::unique_ptr<void, int (*)(void *)> handle_;
};

/// The caller's elements for an input, with their shape. It borrows the elements until the call that it is made for returns.
class Input {
 public:
  /// From a vector, an array or a span, which must have as many elements as the shape.
  template <class Range>
  Input(std::string name, const Range &values, std::vector<std::uint32_t> shape)
      : info_{std::move(name), std::move(shape), type_of(std::data(values))}, data_(std::data(values)) {
    if (std::size(values) == info_.size()) return;
    detail::fail({MXPRED_ERROR_INVALID_ARGUMENT, "input " + info_.name + " has " + std::to_string(std::size(values)) +
                                                     " elements, and its shape " + std::to_string(info_.size())});
    // The library refuses this type, and so reads no element.
    info_.dtype = MXPRED_DTYPE_AUTO;
  }
  /// Of any type, such as MXPRED_DTYPE_BOOL.
  Input(TensorInfo info, const void *data) : info_(std::move(info)), data_(data) {}

  MXPredTensor raw() const noexcept {
    return {info_.name.c_str(), info_.dtype, static_cast<std::uint32_t>(info_.shape.size()), info_.shape.data(), data_};
  }

 private:
  template <class T>
  static constexpr int type_of(const T *) {
    static_assert(std::is_same_v<T, bool> || dtype_of<T> != MXPRED_DTYPE_AUTO, "this is not an element type");
    return std::is_same_v<T, bool> ? MXPRED_DTYPE_BOOL : dtype_of<T>;
  }

  TensorInfo info_;
  const void *data_;
};

/// An output's elements with their shape: a contiguous range, from which a std::span can be made. It keeps its run alive.
template <class T>
class Output {
 public:
  const std::vector<std::uint32_t> &shape() const noexcept { return info_.shape; }
  const std::string &name() const noexcept { return info_.name; }
  const T *data() const noexcept { return data_.get(); }
  std::size_t size() const noexcept { return info_.size(); }
  const T *begin() const noexcept { return data(); }
  const T *end() const noexcept { return data() + size(); }
  const T &operator[](std::size_t index) const noexcept { return data()[index]; }

 private:
  friend class Run;
  Output(TensorInfo info, std::shared_ptr<const T> data) : info_(std::move(info)), data_(std::move(data)) {}

  TensorInfo info_;
  std::shared_ptr<const T> data_;
};

/// A run from submit(). Copies share it. When the last of them and of its outputs goes, it is cancelled if unfinished.
class Run {
 public:
  /// Takes over a handle from the C interface.
  explicit Run(MXPredRunHandle handle) : handle_(handle, MXPredRunFree) {}
  MXPredRunHandle handle() const noexcept { return handle_.get(); }
  /// False if submitting failed.
  explicit operator bool() const noexcept { return handle() != nullptr; }

  /// Waits for that output, and throws if the run has failed.
  template <class T = float>
  Output<T> output(std::uint32_t index = 0) const {
    const auto tensor = detail::ask<MXPredTensor>(MXPredRunGetOutput, handle(), index);
    const MXPredTensorInfo info = {tensor.name, tensor.dtype, tensor.ndim, tensor.shape};
    if (!detail::has_type<T>(info)) return {TensorInfo{{}, {0}}, nullptr};
    return {detail::copy(info), {handle_, static_cast<const T *>(tensor.data)}};
  }

  bool is_ready() const { return detail::ask<int>(MXPredRunWait, handle(), 0) != 0; }
  void wait() const { detail::ask<int>(MXPredRunWait, handle(), -1); }
  /// Whether it finished in time.
  template <class Rep, class Period>
  bool wait_for(std::chrono::duration<Rep, Period> limit) const {
    return detail::ask<int>(MXPredRunWait, handle(), detail::timeout_us(limit)) != 0;
  }
  void cancel() const { check(MXPredRunCancel(handle())); }
  RunTime time() const { return detail::run_time(MXPredRunGetTime, handle()); }

  /// Keeps the run going, and calls `callback(Run, Failure)` on a thread of the library's once it has
  /// finished. It must not throw. A run takes one of then(), future() and co_await.
  template <class Callback>
  void then(Callback callback) const {
    try_then(std::move(callback));
  }

  /// One output, or the run's failure.
  template <class T = float>
  std::future<Output<T>> future(std::uint32_t index = 0) const {
    const auto promise = std::make_shared<std::promise<Output<T>>>();
    auto future = promise->get_future();
    const auto deliver = [promise, index](const Run &self, const Failure &) {
      detail::fulfil(*promise, [&] { return self.output<T>(index); });
    };
    if (!try_then(deliver)) promise->set_value({TensorInfo{{}, {0}}, nullptr});
    return future;
  }

#ifdef MXPRED_HAS_COROUTINES
  struct Awaiter;
  /// `co_await run` gives the finished run, or throws its failure. The coroutine goes on inside the run's callback.
  Awaiter operator co_await() const noexcept;
#endif

 private:
  template <class Callback>
  bool try_then(Callback callback) const {
    auto owned = std::make_unique<std::pair<Run, Callback>>(*this, std::move(callback));
    if (!detail::succeeded(MXPredRunSetCallback(handle(), &call_back<Callback>, owned.get()))) return false;
    owned.release();
    return true;
  }

  template <class Callback>
  static void call_back(MXPredRunHandle, int status, void *data) noexcept {
    std::unique_ptr<std::pair<Run, Callback>> owned(static_cast<std::pair<Run, Callback> *>(data));
    owned->second(owned->first, status == 0 ? Failure() : detail::last_failure());
  }

  std::shared_ptr<void> handle_;
};

#ifdef MXPRED_HAS_COROUTINES
struct Run::Awaiter {
  Run run;
  Failure failure;

  bool await_ready() const noexcept { return false; }
  bool await_suspend(std::coroutine_handle<> coroutine) {
    return run.try_then([this, coroutine](const Run &, Failure error) {
      failure = std::move(error);
      coroutine.resume();
    });
  }
  Run await_resume() const {
    detail::raise(failure);
    return run;
  }
};

inline Run::Awaiter Run::operator co_await() const noexcept { return {*this, {}}; }
#endif

class Predictor;

/// A predictor that someone else owns, as a callback is given it. Its members wait as their C functions do.
class PredictorView {
 public:
  explicit PredictorView(PredictorHandle handle) noexcept : handle_(handle) {}
  PredictorHandle handle() const noexcept { return handle_; }
  /// False if it has no handle, as after a failed creation.
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  std::vector<TensorInfo> inputs() const { return ports(MXPredGetInputCount, MXPredGetInputInfo); }
  std::vector<TensorInfo> outputs() const { return ports(MXPredGetOutputCount, MXPredGetOutputInfo); }

  /// Copies the inputs and queues a run on them. Threads need no lock around it. It waits for a place in the queue.
  Run submit(const std::vector<Input> &inputs) const { return submit_within(inputs, -1); }
  /// Throws if no place is free in time.
  template <class Rep, class Period>
  Run submit(const std::vector<Input> &inputs, std::chrono::duration<Rep, Period> limit) const {
    return submit_within(inputs, detail::timeout_us(limit));
  }

  /// A standing value with a shape of its own.
  void set_input(const Input &input) const {
    const MXPredTensor tensor = input.raw();
    check(MXPredSetInputTensor(handle_, &tensor));
  }
  template <class T>
  void set_input(const std::string &name, const T *values, std::size_t size) const {
    if (!detail::has_type<T>(detail::ask<MXPredTensorInfo>(MXPredFindInput, handle_, name.c_str()))) return;
    if (!detail::fits_one_copy(size)) return;
    check(MXPredSetInput(handle_, name.c_str(), reinterpret_cast<const float *>(values), static_cast<std::uint32_t>(size)));
  }
  /// From a vector, an array or a span.
  template <class Range>
  void set_input(const std::string &name, const Range &values) const {
    set_input(name, std::data(values), std::size(values));
  }
  void set_input_from_output(const std::string &name, PredictorView source, std::uint32_t index = 0) const {
    check(MXPredSetInputFromOutput(handle_, name.c_str(), source.handle_, index));
  }
  /// Has each later run hand this output on to this input.
  void link_state(const std::string &name, std::uint32_t index) const {
    check(MXPredLinkState(handle_, name.c_str(), index));
  }
  void reset_state() const { check(MXPredResetState(handle_)); }

  /// Has later runs read the input in place, from memory of the predictor's device: see MXPredBindInput.
  template <class T>
  void bind_input(const std::string &name, const T *values, std::size_t size) const {
    if (!detail::has_type<T>(detail::ask<MXPredTensorInfo>(MXPredFindInput, handle_, name.c_str()))) return;
    check(MXPredBindInput(handle_, name.c_str(), values, size));
  }
  /// Has later runs write the output there; null undoes that. See MXPredBindOutput.
  template <class T>
  void bind_output(std::uint32_t index, T *values, std::size_t size) const {
    if (!detail::has_type<T>(detail::ask<MXPredTensorInfo>(MXPredGetOutputInfo, handle_, index))) return;
    check(MXPredBindOutput(handle_, index, values, size));
  }

  void forward() const { check(MXPredForward(handle_)); }

  /// Queues a run, or throws if the queue is full. `callback(PredictorView, Failure)` is called on a thread of the
  /// library's. As in a std::thread, it must not throw.
  template <class Callback>
  void forward_then(Callback callback) const {
    try_forward_then(std::move(callback));
  }

  /// Queues a run, or throws if the queue is full. The future holds one output of that very run, or its failure.
  template <class T = float>
  std::future<std::vector<T>> forward_async(std::uint32_t index = 0) const {
    const auto promise = std::make_shared<std::promise<std::vector<T>>>();
    auto future = promise->get_future();
    const auto deliver = [promise, index](PredictorView self, const Failure &) {
      detail::fulfil(*promise, [&] { return self.output<T>(index); });
    };
    if (!try_forward_then(deliver)) promise->set_value({});
    return future;
  }

#ifdef MXPRED_HAS_COROUTINES
  /// `co_await predictor.run()` queues a run, and throws if it fails. The coroutine goes on inside the run's
  /// callback, where output() gives that run's outputs at once.
  [[nodiscard]] auto run() const noexcept {
    struct Awaiter {
      PredictorHandle handle;
      Failure failure;

      bool await_ready() const noexcept { return false; }
      bool await_suspend(std::coroutine_handle<> coroutine) {
        return PredictorView(handle).try_forward_then([this, coroutine](PredictorView, Failure error) {
          failure = std::move(error);
          coroutine.resume();
        });
      }
      void await_resume() const { detail::raise(failure); }
    };
    return Awaiter{handle_, {}};
  }
#endif

  /// In the current run.
  std::vector<std::uint32_t> output_shape(std::uint32_t index = 0) const {
    std::uint32_t *shape = nullptr;
    std::uint32_t ndim = 0;
    check(MXPredGetOutputShape(handle_, index, &shape, &ndim));
    return {shape, shape + ndim};
  }
  template <class T>
  void read_output(std::uint32_t index, T *values, std::size_t size) const {
    try_read_output(index, values, size);
  }
  template <class T = float>
  std::vector<T> output(std::uint32_t index = 0) const {
    std::vector<T> values(TensorInfo{{}, output_shape(index)}.size());
    if (!try_read_output(index, values.data(), values.size())) values.clear();
    return values;
  }

  bool is_ready() const { return detail::ask<int>(MXPredIsReady, handle_) != 0; }
  bool is_output_ready(std::uint32_t index) const { return detail::ask<int>(MXPredIsOutputReady, handle_, index) != 0; }
  void wait() const { detail::ask<int>(MXPredWait, handle_, -1); }
  /// Whether the current run finished in time.
  template <class Rep, class Period>
  bool wait_for(std::chrono::duration<Rep, Period> limit) const {
    return detail::ask<int>(MXPredWait, handle_, detail::timeout_us(limit)) != 0;
  }
  int event_fd() const {
    int fd = -1;
    check(MXPredGetEventFd(handle_, &fd));
    return fd;
  }
  /// On Windows, a HANDLE to wait for.
  void *event_handle() const { return detail::ask<void *>(MXPredGetEventHandle, handle_); }
  void cancel() const { check(MXPredCancel(handle_)); }
  /// Has the queued requests stop waiting for company.
  void flush() const { check(MXPredFlush(handle_)); }
  MXPredStatistics statistics() const {
    MXPredStatistics counts;
    check(MXPredGetStatistics(handle_, &counts, sizeof counts));
    return counts;
  }

  RunTime run_time() const { return detail::run_time(MXPredGetRunTime, handle_); }
  /// Null turns profiling off.
  void set_profiler(const Profiler *profiler) const {
    check(MXPredSetProfiler(handle_, profiler ? profiler->handle() : nullptr));
  }

  Predictor clone() const;
  /// Only the names and shapes of `inputs` count.
  Predictor reshape(const std::vector<TensorInfo> &inputs) const;

 protected:
  PredictorHandle handle_;

 private:
  Run submit_within(const std::vector<Input> &inputs, std::int64_t timeout_us) const {
    std::vector<MXPredTensor> tensors;
    for (const Input &input : inputs) tensors.push_back(input.raw());
    return Run(detail::ask<MXPredRunHandle>(MXPredSubmit, handle_, tensors.data(), tensors.size(), timeout_us));
  }

  template <class Count, class Describe>
  std::vector<TensorInfo> ports(Count count, Describe describe) const {
    std::vector<TensorInfo> found(detail::ask<std::uint32_t>(count, handle_));
    for (std::uint32_t i = 0; i < found.size(); ++i) {
      found[i] = detail::copy(detail::ask<MXPredTensorInfo>(describe, handle_, i));
    }
    return found;
  }

  template <class Callback>
  bool try_forward_then(Callback callback) const {
    auto owned = std::make_unique<Callback>(std::move(callback));
    if (!detail::succeeded(MXPredForwardAsync(handle_, &call_back<Callback>, owned.get()))) return false;
    owned.release();
    return true;
  }

  template <class T>
  bool try_read_output(std::uint32_t index, T *values, std::size_t size) const {
    return detail::has_type<T>(detail::ask<MXPredTensorInfo>(MXPredGetOutputInfo, handle_, index)) &&
           detail::fits_one_copy(size) &&
           detail::succeeded(MXPredGetOutput(handle_, index, reinterpret_cast<float *>(values), static_cast<std::uint32_t>(size)));
  }

  template <class Callback>
  static void call_back(PredictorHandle handle, int status, void *data) noexcept {
    std::unique_ptr<Callback> callback(static_cast<Callback *>(data));
    (*callback)(PredictorView(handle), status == 0 ? Failure() : detail::last_failure());
  }
};

/// Owns a predictor. Destroying it cancels its runs and waits for its callbacks, except inside one.
class Predictor : public PredictorView {
 public:
  /// Takes over a handle from the C interface.
  explicit Predictor(PredictorHandle handle = nullptr) noexcept : PredictorView(handle) {}
  Predictor(Predictor &&other) noexcept : PredictorView(other.release()) {}
  Predictor &operator=(Predictor other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Predictor() { MXPredFree(handle_); }

  PredictorHandle release() noexcept { return std::exchange(handle_, nullptr); }

  /// An ONNX model has no symbol.
  static Predictor from_files(const std::optional<std::string> &symbol_path, const std::string &weights_path,
                              const std::vector<TensorInfo> &inputs = {}, const Options &options = {}) {
    const char *symbol = symbol_path ? symbol_path->c_str() : nullptr;
    return create(inputs, options, MXPredCreateFromFiles, symbol, weights_path.c_str());
  }
  static Predictor from_memory(const std::optional<std::string> &symbol_json, const void *weights, std::size_t size,
                               const std::vector<TensorInfo> &inputs = {}, const Options &options = {}) {
    const char *symbol = symbol_json ? symbol_json->c_str() : nullptr;
    return create(inputs, options, MXPredCreateWithOptions, symbol, weights, size);
  }

 private:
  template <class Function, class... Model>
  static Predictor create(const std::vector<TensorInfo> &inputs, const Options &options, Function function,
                          Model... model) {
    std::vector<MXPredTensorInfo> infos;
    for (const TensorInfo &input : inputs) {
      const auto ndim = static_cast<std::uint32_t>(input.shape.size());
      infos.push_back({input.name.c_str(), input.dtype, ndim, input.shape.data()});
    }
    std::vector<const char *> keys;
    for (const std::string &key : options.output_keys) keys.push_back(key.c_str());
    MXPredOptions raw = MXPRED_OPTIONS_INIT;
    raw.dev_type = options.dev_type;
    raw.dev_id = options.dev_id;
    raw.num_threads = options.num_threads;
    raw.queue_depth = options.queue_depth;
    raw.precision = options.precision;
    raw.cpu_isa = options.cpu_isa;
    raw.cache_dir = options.cache_dir.empty() ? nullptr : options.cache_dir.c_str();
    raw.output_keys = keys.data();
    raw.num_output_keys = keys.size();
    raw.lazy_outputs = options.lazy_outputs.data();
    raw.num_lazy_outputs = options.lazy_outputs.size();
    raw.algorithms = options.algorithms;
    raw.true_box_count = options.true_box_count;
    raw.seed = options.seed;
    raw.quantize = options.quantize;
    raw.cpu_int8 = options.cpu_int8;
    raw.max_batch = options.max_batch;
    raw.parallel_runs = options.parallel_runs;
    raw.max_delay_us = options.max_delay_us;
    raw.cache_limit_mb = options.cache_limit_mb;
    return Predictor(detail::ask<PredictorHandle>(function, model..., infos.data(), infos.size(), &raw));
  }
};

inline Predictor PredictorView::clone() const { return Predictor(detail::ask<PredictorHandle>(MXPredClone, handle_)); }

inline Predictor PredictorView::reshape(const std::vector<TensorInfo> &inputs) const {
  std::vector<const char *> keys;
  std::vector<std::uint32_t> ends{0}, sizes;
  for (const TensorInfo &input : inputs) {
    keys.push_back(input.name.c_str());
    sizes.insert(sizes.end(), input.shape.begin(), input.shape.end());
    ends.push_back(static_cast<std::uint32_t>(sizes.size()));
  }
  const auto count = static_cast<std::uint32_t>(keys.size());
  return Predictor(detail::ask<PredictorHandle>(MXPredReshape, count, keys.data(), ends.data(), sizes.data(), handle_));
}

#ifndef MXPRED_HAS_EXCEPTIONS
}  // namespace without_exceptions
#endif
}  // namespace mxpred

#endif
