// Embeds sentences with all-MiniLM-L6-v2, several at a time, and finds for each the one closest in meaning.
//
//   embeddings cpu|gpu model.onnx
//
// The model is onnx/model.onnx of Xenova/all-MiniLM-L6-v2 on Hugging Face, and the ids are its tokenizer's.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>

#include <mxpred.hpp>

namespace {

constexpr std::uint32_t kLength = 16;
constexpr std::size_t kInFlight = 3;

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

// Returns at once. token_type_ids keeps the zeros that it was created with.
std::future<Vector> submit(const mxpred::Predictor &predictor, std::vector<std::int64_t> ids) {
  std::vector<std::int64_t> mask(ids.size(), 1);
  ids.resize(kLength);
  mask.resize(kLength);
  predictor.set_input("input_ids", ids);
  predictor.set_input("attention_mask", mask);
  return predictor.forward_async();
}

// The mean of the tokens that are not padding, scaled to length 1.
Vector pool(const Vector &states, std::size_t tokens) {
  Vector sum(states.size() / kLength);
  for (std::size_t i = 0; i < tokens * sum.size(); ++i) sum[i % sum.size()] += states[i];
  const float length = std::sqrt(dot(sum, sum));
  for (float &x : sum) x /= length;
  return sum;
}

std::vector<Vector> embed(const mxpred::Predictor &model) {
  // Clones share the weights, and each is one request in flight.
  std::vector<mxpred::Predictor> clones;
  while (clones.size() < kInFlight) clones.push_back(model.clone());

  std::deque<std::future<Vector>> pending;
  std::vector<Vector> embeddings;
  for (std::size_t next = 0; embeddings.size() < kSentences.size();) {
    for (; next < kSentences.size() && pending.size() < kInFlight; ++next) {
      pending.push_back(submit(clones[next % kInFlight], kSentences[next].ids));
    }
    embeddings.push_back(pool(pending.front().get(), kSentences[embeddings.size()].ids.size()));
    pending.pop_front();
  }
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
  // The file gives the types, and says that the other inputs have this shape too.
  const auto model = mxpred::Predictor::from_files(std::nullopt, argv[2], {{"input_ids", {1, kLength}}}, options);
  const auto embeddings = embed(model);

  for (std::size_t i = 0; i < embeddings.size(); ++i) {
    Vector cosines;
    for (const Vector &other : embeddings) cosines.push_back(dot(embeddings[i], other));
    cosines[i] = -1;
    const auto closest = std::max_element(cosines.begin(), cosines.end());
    std::printf("%-40s %.2f  %s\n", kSentences[i].text, *closest, kSentences[closest - cosines.begin()].text);
  }
  return 0;
} catch (const mxpred::Error &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
