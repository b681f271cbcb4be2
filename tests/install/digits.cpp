// Classifies the held-out digits through the installed C++ header.   Usage: digits FOLDER
#include <algorithm>
#include <fstream>
#include <iostream>

#include <mxpred.hpp>

int main(int, char **argv) {
  const std::string folder = argv[1];
  auto predictor =
      mxpred::Predictor::from_files(folder + "/digits-symbol.json", folder + "/digits-0000.params", {{"data", {1, 64}}});
  std::ifstream file(folder + "/held-out.txt");
  std::vector<float> pixels(64);
  int right = 0, all = 0;
  for (int digit; file >> digit; ++all) {
    for (float &pixel : pixels) file >> pixel;
    predictor.set_input("data", pixels);
    const std::vector<float> probabilities = predictor.forward_async().get();
    right += std::max_element(probabilities.begin(), probabilities.end()) - probabilities.begin() == digit;
  }
  std::cout << right << " of " << all << " are right in C++\n";
  return right < 340;
}
