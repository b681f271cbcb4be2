// mxpred.hpp under -fno-exceptions: a failed call gives an empty result, and take_error() tells why.
#include <mxpred.hpp>

#include "support.h"

namespace {

const Tower TOWER = {2, 8, 3, 0};

bool failed(MXPRED_ERROR code, const char *word) {
  const mxpred::Failure error = mxpred::take_error();
  return error && error->code() == code && strstr(error->what(), word) && !mxpred::take_error();
}

struct Task {
  struct promise_type {
    Task get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() {}
  };
};

Task await_run(mxpred::PredictorView p, std::promise<bool> &outcome) {
  co_await p.run();
  outcome.set_value(bool(mxpred::take_error()));
}

// Every call on a predictor that was never made fails, and none hangs or crashes.
void without_a_model() {
  const auto p = mxpred::Predictor::from_files(std::nullopt, "absent.onnx");
  const std::vector<float> values(4);
  p.set_input("data", values);
  p.forward();
  REQUIRE(!p && p.inputs().empty() && p.output().empty() && p.event_fd() == -1 && !p.clone());
  const mxpred::Run run = p.submit({{"data", values, {4}}});
  REQUIRE(!run && run.output().size() == 0 && run.future().get().size() == 0 && p.forward_async().get().empty());
  REQUIRE(failed(MXPRED_ERROR_IO, "absent"));
  std::promise<bool> has_failed;
  await_run(p, has_failed);
  REQUIRE(has_failed.get_future().get());
}

void with_a_model(const mxpred::Options &options) {
  std::size_t size;
  char *symbol = tower_symbol(TOWER), *weights = tower_weights(TOWER, &size);
  const auto p = mxpred::Predictor::from_memory(symbol, weights, size, {{"data", {2, 8}}}, options);
  free(symbol);
  free(weights);
  std::vector<float> values(16), bound(16);
  tower_fill(TOWER, values.data(), 0);
  REQUIRE(p && p.output().empty() && failed(MXPRED_ERROR_NO_RUN, "forward"));
  p.set_input("data", std::vector<std::int8_t>(16));
  REQUIRE(failed(MXPRED_ERROR_INVALID_ARGUMENT, "type"));
  REQUIRE(!p.submit({{"data", values, {1000, 8}}}) && failed(MXPRED_ERROR_INVALID_ARGUMENT, "16 elements"));

  const mxpred::Run run = p.submit({{"data", values, {2, 8}}});
  REQUIRE(run.output<double>().size() == 0 && failed(MXPRED_ERROR_INVALID_ARGUMENT, "type"));
  REQUIRE(tower_holds(TOWER, run.future().get().data(), TOWER.layers));
  std::promise<mxpred::Failure> told;
  p.submit({{"data", values, {4, 4}}}).then([&](const mxpred::Run &, mxpred::Failure failure) { told.set_value(failure); });
  REQUIRE(told.get_future().get()->code() == MXPRED_ERROR_INVALID_MODEL);

  if (options.dev_type == MXPRED_DEVICE_CPU) {
    p.bind_input("data", values.data(), values.size());
    p.bind_output(0, bound.data(), bound.size());
    p.forward();
    p.wait();
    REQUIRE(tower_holds(TOWER, bound.data(), TOWER.layers));
  }
  REQUIRE(!mxpred::take_error());
}

}  // namespace

int main(int argc, char **argv) {
  mxpred::Options options;
  options.dev_type = options_from(argc, argv).dev_type;
  without_a_model();
  with_a_model(options);
}
