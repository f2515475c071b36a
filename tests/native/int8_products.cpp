// Checks csrc/core/int8 against plain integers, in each variant that this CPU runs. It needs
// neither Python nor torch, so scripts/check_emulated.sh runs it in seconds.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "core/int8.h"

using namespace padless;

namespace {

std::mt19937 generator;

// Whether every sum is exact. With `extreme`, every product is as large as it can be.
bool is_exact(int rows, int vectors, int depth, bool extreme) {
  const int first = kWidth, columns = vectors * kWidth, deep = round_up(depth, 4);
  const int units = round_up(first + columns, int8::kBlock), stride = round_up(depth, kWidth);
  std::vector<int> weights(units * deep);
  std::vector<uint8_t> blocked(units * deep);
  for (int u = 0; u < units; ++u) {
    for (int k = 0; k < deep; ++k) {
      const int weight = extreme ? (u % 2 ? 127 : -128) : int(generator() % 256) - 128;
      weights[u * deep + k] = weight;
      blocked[(u / 16 * deep + k / 4 * 4) * 16 + u % 16 * 4 + k % 4] = weight + 128;
    }
  }
  std::vector<int8_t> values(rows * stride, 99);
  std::vector<int8::RowScale> scales(rows);
  for (int i = 0; i < rows; ++i) {
    std::vector<float> row(depth);
    for (float& x : row) x = extreme ? 1 - i % 2 * 2 : std::normal_distribution<float>()(generator);
    scales[i] = int8::quantize_row(row.data(), depth, &values[i * stride]);
    for (int k = 0; k < depth; ++k) {
      const float step = scales[i].scale;
      if (!(std::abs(values[i * stride + k] * step - row[k]) <= 0.501f * step)) return false;
    }
    scales[i].scale = 1;
  }
  std::vector<float> ones(units, 1), c(rows * columns);
  int8::multiply(rows, first, columns, {{values.data(), stride}, scales.data()},
                 {blocked.data(), ones.data(), depth}, {c.data(), columns}, {}, rows % 2);
  for (int i = 0; i < rows * columns; ++i) {
    int sum = 0;
    for (int k = 0; k < depth; ++k) {
      sum += values[i / columns * stride + k] * weights[(first + i % columns) * deep + k];
    }
    if (c[i] != sum) return false;
  }
  return true;
}

}  // namespace

int main() {
  for (int variant = 0; variant <= int8::has_dot_product(); ++variant) {
    int8::use_dot_product = variant;
    for (int rows = 1; rows <= 14; ++rows) {
      for (int vectors : {1, 4, 11}) {
        for (int depth : {1, 6, 64, 131}) {
          if (is_exact(rows, vectors, depth, false) && is_exact(rows, vectors, depth, true))
            continue;
          std::printf("variant %d is wrong on %d rows, %d vectors and depth %d\n", variant, rows,
                      vectors, depth);
          return 1;
        }
      }
    }
    std::printf("%s: exact\n", variant ? "dot products" : "multiply and add");
  }
}
