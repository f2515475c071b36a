// Finds, in integers, the rows of an int8 table that might beat each query's threshold.
//
// A query x is s (q + e), with q integers and e what rounding left. By Cauchy and Schwarz,
//
//   x . codes  <=  s (q . codes + |e| |codes|),
//
// so nothing is lost however coarse q is: a coarser one only lets more rows pass. That is traded
// for speed. q is small enough that x86 without VNNI can add its products in 16 bits four times
// before it must widen them, which takes 5 multiplications in place of 8.
#pragma once

#include "core/arena.h"
#include "core/int8.h"
#include "tables/int8_table.h"

namespace padless::linear_topk {

// Up to 256 neighbouring rows. `scales` and `bias` have room for whole register tiles.
struct Int8Tile {
  Matrix<const Code> codes;
  int64_t rows;
  const float *scales, *bias;
};

class Int8Filter {
 public:
  // For at most `queries` queries, and tiles of at most `rows` rows. Both are whole vectors.
  Int8Filter(Arena& arena, int64_t width, int64_t queries, int64_t rows);

  void set_queries(Matrix<const float> x, int64_t count);

  // Writes the hits, as lanes.h describes them, and returns their number. For each query the rows
  // ascend. Rows and queries beyond the last may be among them.
  int64_t run(const Int8Tile& tile, const float* thresholds, uint32_t* hits);

 private:
  void copy_rows(const Int8Tile& tile);
  float largest_norm(int64_t rows) const;

  template <class Dot, int N>
  uint32_t* search(const Int8Tile& tile, int64_t query, float norm, const float* thresholds,
                   uint32_t* hits) const;

  int64_t width_, depth_, count_ = 0;  // depth is the width in whole groups
  int8_t* queries_;                    // q, as [queries / kWidth, depth / 4, kWidth, 4]
  float *scales_, *errors_;            // s and |e|
  uint32_t* starts_;                   // what takes off the codes' offset
  Matrix<uint8_t> rows_;               // the tile's codes plus 128
  float recent_hits_ = 0;              // in a tile, on average
};

}  // namespace padless::linear_topk
