// Embeds sentences with all-MiniLM-L6-v2, from several threads on one handle, and finds for each the one closest in
// meaning. Each request has its sentence's own length, so nothing is padded.
//
//   embeddings cpu|gpu model.onnx
//
// The model is onnx/model.onnx of Xenova/all-MiniLM-L6-v2 on Hugging Face, and the ids are its tokenizer's.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <future>
#include <numeric>

#include <mxpred.hpp>

namespace {

constexpr std::size_t kThreads = 3;

// Each sentence of the first half has its closest in the same place of the second.
struct Sentence {
  const char *text;
  std::vector<std::int64_t> ids;
};

const std::vector<Sentence> kSentences = {
    {"A cat sleeps on the sofa.", {101, 1037, 4937, 25126, 2006, 1996, 10682, 1012, 102}},
    {"The stock market fell sharply today.", {101, 1996, 4518, 3006, 3062, 9249, 2651, 1012, 102}},
    {"How do I bake bread?", {101, 2129, 2079, 1045, 8670, 3489, 7852, 1029, 102}},
    {"A kitten is napping on the couch.", {101, 1037, 18401, 2003, 18996, 4691, 2006, 1996, 6411, 1012, 102}},
    {"Shares dropped at the close of trading.", {101, 6661, 3333, 2012, 1996, 2485, 1997, 6202, 1012, 102}},
    {"Give me a recipe for a loaf.", {101, 2507, 2033, 1037, 17974, 2005, 1037, 27048, 1012, 102}},
};

using Vector = std::vector<float>;

float dot(const Vector &a, const Vector &b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0f); }

// The mean of the tokens' states, scaled to length 1.
Vector embed(const mxpred::Predictor &model, const std::vector<std::int64_t> &ids) {
  const std::vector<std::uint32_t> shape = {1, static_cast<std::uint32_t>(ids.size())};
  const std::vector<std::int64_t> ones(ids.size(), 1);
  const std::vector<std::int64_t> zeros(ids.size(), 0);
  // One call copies the inputs and queues the run, so the threads need no lock.
  const mxpred::Run run =
      model.submit({{"input_ids", ids, shape}, {"attention_mask", ones, shape}, {"token_type_ids", zeros, shape}});
  const mxpred::Output<float> states = run.output();

  Vector sum(states.shape().back());
  for (std::size_t i = 0; i < states.size(); ++i) sum[i % sum.size()] += states[i];
  const float length = std::sqrt(dot(sum, sum));
  for (float &x : sum) x /= length;
  return sum;
}

std::vector<Vector> embed_all(const mxpred::Predictor &model) {
  std::vector<Vector> embeddings(kSentences.size());
  std::vector<std::future<void>> threads;
  for (std::size_t first = 0; first < kThreads; ++first) {
    threads.push_back(std::async(std::launch::async, [&, first] {
      for (std::size_t i = first; i < kSentences.size(); i += kThreads) embeddings[i] = embed(model, kSentences[i].ids);
    }));
  }
  // This passes on a thread's exception.
  for (auto &thread : threads) thread.get();
  return embeddings;
}

}  // namespace

int main(int argc, char **argv) try {
  const std::string device = argc == 3 ? argv[1] : "";
  if (device != "cpu" && device != "gpu") {
    std::fprintf(stderr, "usage: %s cpu|gpu model.onnx\n", argv[0]);
    return 2;
  }
  mxpred::Options options;
  options.dev_type = device == "gpu" ? MXPRED_DEVICE_CUDA : MXPRED_DEVICE_CPU;
  const auto model = mxpred::Predictor::from_files(std::nullopt, argv[2], {}, options);
  const auto embeddings = embed_all(model);

  bool all_paired = true;
  for (std::size_t i = 0; i < embeddings.size(); ++i) {
    Vector cosines;
    for (const Vector &other : embeddings) cosines.push_back(dot(embeddings[i], other));
    cosines[i] = -1;
    const std::size_t closest = std::max_element(cosines.begin(), cosines.end()) - cosines.begin();
    std::printf("%-40s %.2f  %s\n", kSentences[i].text, cosines[closest], kSentences[closest].text);
    all_paired &= closest == (i + kSentences.size() / 2) % kSentences.size();
  }
  if (!all_paired) std::fprintf(stderr, "these are not the pairs that all-MiniLM-L6-v2 finds\n");
  return all_paired ? 0 : 1;
} catch (const mxpred::Error &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
