// mxpred.hpp. It is built as C++17, and again as C++20 with its coroutines.
#include <mxpred.hpp>

#include "support.h"

namespace {

const Tower TOWER = {2, 8, 3, 0};

std::vector<float> values(Tower tower, int seed) {
  std::vector<float> result(tower_size(tower));
  tower_fill(tower, result.data(), seed);
  return result;
}

mxpred::Predictor create(const mxpred::Options &options) {
  std::size_t size;
  using Owned = std::unique_ptr<char, void (*)(void *)>;
  const Owned symbol(tower_symbol(TOWER), free), weights(tower_weights(TOWER, &size), free);
  return mxpred::Predictor::from_memory(symbol.get(), weights.get(), size, {{"data", {2, 8}}}, options);
}

template <class Action>
bool throws(MXPRED_ERROR code, const char *word, Action action) {
  try {
    action();
  } catch (const mxpred::Error &error) {
    return error.code() == code && strstr(error.what(), word);
  }
  return false;
}

// Fails for an index that is not 0 or 1.
mxpred::Predictor lookup(const mxpred::Options &options) {
  const char *symbol = R"({"nodes":[{"op":"null","name":"table","inputs":[]},{"op":"null","name":"at","inputs":[]},
      {"op":"take","name":"pick","attrs":{"mode":"raise"},"inputs":[[0,0,0],[1,0,0]]}],
      "arg_nodes":[0,1],"heads":[[2,0,0]]})";
  auto p = mxpred::Predictor::from_memory(symbol, nullptr, 0, {{"table", {2}}, {"at", {1}, MXPRED_DTYPE_I32}}, options);
  p.set_input("at", std::vector<std::int32_t>{5});
  return p;
}

void blocking(const mxpred::Options &options) {
  mxpred::Predictor p = create(options);
  REQUIRE(p.inputs().size() == 1 && p.inputs()[0].name == "data" && p.outputs()[0].size() == 16);
  REQUIRE(throws(MXPRED_ERROR_NO_RUN, "forward", [&] { p.output(); }));
  REQUIRE(throws(MXPRED_ERROR_INVALID_ARGUMENT, "type", [&] { p.set_input("data", std::vector<std::int8_t>(16)); }));
  const mxpred::Profiler profiler;
  p.set_profiler(&profiler);
  p.set_input("data", values(TOWER, 1));
  p.forward();
  REQUIRE(p.wait_for(std::chrono::hours::max()) && p.is_ready() && p.output() == values(TOWER, 4));
  REQUIRE(throws(MXPRED_ERROR_INVALID_ARGUMENT, "type", [&] { p.output<std::uint8_t>(); }));
  REQUIRE(p.run_time().compute.count() > 0 && profiler.table().find("fc3") != std::string::npos);

  mxpred::Predictor next = p.clone();
  next.set_input_from_output("data", p);
  const PredictorHandle old = p.handle();
  p = p.reshape({{"data", {5, 8}}});
  REFUSED(MXPredForward(old), INVALID_HANDLE, "freed");
  REQUIRE(p.outputs()[0].shape[0] == 5 && next.forward_async().get() == values(TOWER, 7));
  REQUIRE(throws(MXPRED_ERROR_IO, "absent", [] { mxpred::Predictor::from_files(std::nullopt, "absent.onnx"); }));
  REQUIRE(mxpred::devices().at(0).dev_type == MXPRED_DEVICE_CPU && !mxpred::version().empty());
}

void futures_and_lambdas(mxpred::Options options) {
  options.queue_depth = 6;
  const mxpred::Predictor p = create(options);
  std::promise<void> entered, gate;
  p.forward_then([&entered, open = gate.get_future()](mxpred::PredictorView, std::exception_ptr error) {
    REQUIRE(!error);
    entered.set_value();
    open.wait();
  });
  entered.get_future().wait();
  std::vector<std::future<std::vector<float>>> answers;
  for (int seed = 0; seed < 6; seed++) {
    p.set_input("data", values(TOWER, seed));
    answers.push_back(p.forward_async());
  }
  const auto token = std::make_shared<int>();
  REQUIRE(throws(MXPRED_ERROR_QUEUE_FULL, "queue full", [&] { p.forward_then([token](auto, auto) { abort(); }); }));
  REQUIRE(token.use_count() == 1);
  gate.set_value();
  for (int seed = 0; seed < 6; seed++) REQUIRE(answers[seed].get() == values(TOWER, seed + 3));

  const mxpred::Predictor failing = lookup(options);
  REQUIRE(throws(MXPRED_ERROR_RUN_FAILED, "take", [&] { failing.forward_async().get(); }));
}

Tower with_rows(std::uint32_t rows) { return {rows, TOWER.width, TOWER.layers, 0}; }

mxpred::Run submit_rows(mxpred::PredictorView p, std::uint32_t rows) {
  return p.submit({{"data", values(with_rows(rows), 0), {rows, TOWER.width}}});
}

bool is_answer(const mxpred::Output<float> &output, std::uint32_t rows) {
  const std::vector<std::uint32_t> shape = {rows, TOWER.width};
  return output.shape() == shape && std::vector<float>(output.begin(), output.end()) == values(with_rows(rows), 3);
}

void requests(const mxpred::Options &options) {
  mxpred::Predictor p = create(options);
  std::vector<std::future<mxpred::Output<float>>> answers;
  for (std::uint32_t rows = 1; rows < 12; rows++) answers.push_back(submit_rows(p, rows).future());
  for (std::uint32_t rows = 1; rows < 12; rows++) REQUIRE(is_answer(answers[rows - 1].get(), rows));

  p.set_input({"data", values(with_rows(5), 0), {5, TOWER.width}});
  p.forward();
  REQUIRE(p.output_shape()[0] == 5 && p.output() == values(with_rows(5), 3));
  REQUIRE(throws(MXPRED_ERROR_INVALID_ARGUMENT, "elements", [&] { p.submit({{"data", values(TOWER, 0), {1}}}); }));
  REQUIRE(throws(MXPRED_ERROR_INVALID_ARGUMENT, "int32", [&] { p.submit({{"data", std::vector<int>(1), {1}}}); }));
  REQUIRE(throws(MXPRED_ERROR_INVALID_ARGUMENT, "type flag", [&] { submit_rows(p, 1).output<double>(); }));

  const mxpred::Output<float> kept = submit_rows(p, 7).output();
  p = mxpred::Predictor();
  REQUIRE(is_answer(kept, 7));
}

#if __cplusplus >= 202002L
struct Task {
  struct promise_type {
    std::promise<void> done;
    Task get_return_object() { return {done.get_future()}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() { done.set_value(); }
    void unhandled_exception() { done.set_exception(std::current_exception()); }
  };
  std::future<void> done;
};

Task count_then_fail(mxpred::PredictorView p, mxpred::PredictorView failing, int &rounds) {
  for (; rounds < 100; rounds++) {
    p.set_input("data", values(TOWER, rounds));
    co_await p.run();
    REQUIRE(p.output() == values(TOWER, rounds + 3));
    const std::uint32_t rows = 1 + rounds % 5;
    const mxpred::Run run = co_await submit_rows(p, rows);
    REQUIRE(is_answer(run.output(), rows));
  }
  co_await failing.run();
}

void coroutines(const mxpred::Options &options) {
  const mxpred::Predictor p = create(options), failing = lookup(options);
  int rounds = 0;
  REQUIRE(throws(MXPRED_ERROR_RUN_FAILED, "take", [&] { count_then_fail(p, failing, rounds).done.get(); }));
  REQUIRE(rounds == 100);
}
#endif

}  // namespace

int main(int argc, char **argv) {
  mxpred::Options options;
  options.dev_type = options_from(argc, argv).dev_type;
  blocking(options);
  futures_and_lambdas(options);
  requests(options);
#if __cplusplus >= 202002L
  coroutines(options);
#endif
}
