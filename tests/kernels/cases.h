// The tensors that every implementation of `observe` must get right: CPU, emulated CUDA and GPU.
#pragma once

#include <cfloat>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "tests/kernels/reference.h"

namespace dlinspect::testing {

struct Case {
  std::string name;
  Tensor tensor;
};

template <class Storage>
Tensor vector_of(DType dtype, const std::vector<Storage>& codes) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data());
  return {dtype, {bytes, bytes + codes.size() * sizeof(Storage)}, {std::ssize(codes)}, {1}};
}

using Recipe = std::function<double(int64_t index, double normal)>;

// float32, float64 or (by truncation) bfloat16 values.
inline Tensor generate(DType dtype, int64_t count, const Recipe& recipe) {
  std::mt19937_64 random(count);
  std::normal_distribution<double> normal;
  std::vector<double> doubles(count);
  for (int64_t i = 0; i < count; ++i) doubles[i] = recipe(i, normal(random));
  if (dtype == DType::kFloat64) return vector_of(dtype, doubles);
  const std::vector<float> floats(doubles.begin(), doubles.end());
  if (dtype == DType::kFloat32) return vector_of(dtype, floats);
  std::vector<uint16_t> halves(count);
  for (int64_t i = 0; i < count; ++i) halves[i] = bit_cast<uint32_t>(floats[i]) >> 16;
  return vector_of(dtype, halves);
}

inline Tensor normal_tensor(DType dtype, int64_t count) {
  return generate(dtype, count, [](int64_t, double z) { return z; });
}

// Where divergence lives.
inline std::vector<Case> value_cases(DType dtype, int64_t n) {
  const std::vector<std::pair<std::string, Recipe>> recipes = {
      {"normal", [](int64_t, double z) { return z; }},
      {"near 1e30", [](int64_t, double z) { return z * 1e30; }},
      {"near 1e-30", [](int64_t, double z) { return z * 1e-30; }},
      {"squares on the edge of underflow", [](int64_t, double z) { return z * 3e-21; }},
      {"squares on the edge of overflow", [](int64_t, double z) { return z * 1e18; }},
      {"subnormal", [](int64_t, double z) { return z * 1e-39; }},
      {"largest floats", [](int64_t, double z) { return std::copysign(FLT_MAX, z); }},
      {"mean 1e4 times the spread", [](int64_t, double z) { return 1e4 + z; }},
      {"mean 1e7 times the spread", [](int64_t, double z) { return 1e7 + z; }},
      {"drifting mean",
       [](int64_t i, double z) { return 1e4 + 0.01 * static_cast<double>(i) + z; }},
      {"mean that collapses", [=](int64_t i, double z) { return i < n / 2 ? 1e6 + z : z * 1e-6; }},
      {"constant", [](int64_t, double) { return 0.1F; }},
      {"all zero", [](int64_t, double z) { return std::copysign(0.0, z); }},
      {"half zero", [](int64_t, double z) { return std::max(z, 0.0); }},
      {"outlier first", [](int64_t i, double z) { return i == 0 ? 1e30 : z; }},
      {"outlier hiding the rest", [=](int64_t i, double) { return i % 64 == 0 ? 0x1p24 : 0.99; }},
      {"one NaN", [=](int64_t i, double z) { return i == n / 2 ? NAN : z; }},
      {"one inf, last", [=](int64_t i, double z) { return i == n - 1 ? INFINITY : z; }},
      {"attention mask", [](int64_t, double z) { return z > 0 ? -INFINITY : 0; }},
      {"both infinities", [](int64_t, double z) { return std::copysign(INFINITY, z); }},
      {"all NaN", [](int64_t, double) { return NAN; }},
  };
  std::vector<Case> cases;
  cases.reserve(recipes.size());
  for (const auto& [name, recipe] : recipes) cases.push_back({name, generate(dtype, n, recipe)});
  return cases;
}

inline std::vector<Case> layout_cases(DType dtype) {
  const Tensor storage = normal_tensor(dtype, 20'000);
  const auto view = [&](std::vector<int64_t> sizes, std::vector<int64_t> strides, int64_t offset) {
    return Tensor{dtype, storage.bytes, std::move(sizes), std::move(strides), offset};
  };
  return {{"empty", view({3, 0, 2}, {2, 2, 1}, 0)},
          {"0-d", view({}, {}, 7)},
          {"two elements, unaligned", view({2}, {1}, 1)},
          {"unaligned, to the end of the storage", view({19'997}, {1}, 3)},
          {"matrix", view({100, 70}, {70, 1}, 0)},
          {"long rows", view({7, 2500}, {2500, 1}, 0)},
          {"permuted", view({10, 33, 20}, {1, 200, 10}, 0)},
          {"aligned slice of rows", view({5, 20, 64}, {3840, 192, 1}, 64)},
          {"ragged slice of rows", view({90, 101}, {211, 1}, 5)},
          {"every third", view({6000}, {3}, 1)},
          {"broadcast", view({9, 50, 24}, {0, 24, 1}, 0)},
          {"one value broadcast", view({70, 130}, {0, 0}, 2)},
          {"overlapping windows", view({300, 40}, {8, 1}, 0)}};
}

// For each format: all its codes (or for the wide ones, random codes), and its finite ones alone.
inline std::vector<Case> format_cases() {
  std::vector<Case> cases;
  for (int index = 0; index <= static_cast<int>(DType::kUInt64); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (dtype == DType::kFloat64) continue;  // its largest squares overflow in any arithmetic
    visit_format(dtype, [&]<class F>(F) {
      using Storage = typename F::Storage;
      std::mt19937_64 random(index);
      std::vector<Storage> codes(sizeof(Storage) == 2 ? 65'536 : 1024);
      for (size_t i = 0; i < codes.size(); ++i) {
        const uint64_t bits = sizeof(Storage) <= 2 ? i : random();
        std::memcpy(&codes[i], &bits, sizeof(Storage));
      }
      const std::string name = "format " + std::to_string(index);
      cases.push_back({name, vector_of(dtype, codes)});
      if (std::erase_if(codes, [](Storage code) { return !std::isfinite(F::decode(code)); }) > 0) {
        cases.push_back({name + ", finite", vector_of(dtype, codes)});
      }
    });
  }
  return cases;
}

}  // namespace dlinspect::testing
