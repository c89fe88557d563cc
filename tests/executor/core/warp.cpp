// Warp-wide instructions: shuffles and the matrix instructions, modelled on the PTX manual.
#include <cmath>
#include <cstring>

#include "core/state.h"

namespace executor {
namespace {

template <class Arguments>
Arguments& of_lane(void* const* arguments, int lane) {
  if (!arguments[lane]) fail("lane %d has returned, but its warp needs it", lane);
  return *static_cast<Arguments*>(arguments[lane]);
}

float from_bits(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// The values in 16 bits of an operand: one Half or bfloat16, or two int8.
struct Terms {
  float first, second;
};

Terms decode(uint16_t bits, Type type) {
  if (type == kInt8) return {float(int8_t(bits)), float(int8_t(bits >> 8))};
  return {type == kBFloat16 ? from_bits(uint32_t(bits) << 16) : widen_half(bits), 0};
}

// Four 8 x 8 matrices. In registers, lane l holds columns 2 (l % 4) and the next of row l / 4.
struct Matrices {
  uint16_t at[4][8][8];

  uint16_t& held(int matrix, int lane, int half, bool transposed) {
    const int row = lane / 4, column = lane % 4 * 2 + half;
    return transposed ? at[matrix][column][row] : at[matrix][row][column];
  }

  void take(int lane, const uint32_t* pairs, bool transposed) {
    for (int i = 0; i < 8; ++i) held(i / 2, lane, i % 2, transposed) = pairs[i / 2] >> 16 * (i % 2);
  }

  void give(int lane, uint32_t* pairs, bool transposed) {
    for (int i = 0; i < 4; ++i) {
      pairs[i] = held(i, lane, 0, transposed) | uint32_t(held(i, lane, 1, transposed)) << 16;
    }
  }

  // Decodes a 16 x 16 operand: matrices 1 and 3 are its lower rows, and 2 and 3 its right columns.
  void decode_into(Terms (&block)[16][16], Type type) const {
    for (int r = 0; r < 16; ++r) {
      for (int c = 0; c < 16; ++c) block[r][c] = decode(at[r / 8 + c / 8 * 2][r % 8][c % 8], type);
    }
  }
};

struct Move {
  uint32_t* result;
  const uint32_t* pairs;
  const void* row;
  bool transposed;
};

char* row_of(const Move& move) {
  return shared_pointer(*current->block, shared_address(move.row), 16, 16);
}

// Adds left * right to a lane's accumulators, of which it has four for every eight columns.
void accumulate(void* sum, int lane, int columns, const Terms (&left)[16][16],
                const Terms (*right_column)[16], bool add, Type type) {
  for (int i = 0; i < columns / 2; ++i) {
    const Terms* a = left[lane / 4 + i / 2 % 2 * 8];
    const Terms* b = right_column[i / 4 * 8 + lane % 4 * 2 + i % 2];
    double total = 0;
    for (int k = 0; k < 16; ++k)
      total += double(a[k].first) * b[k].first + a[k].second * b[k].second;
    if (type == kInt8) {
      uint32_t& wrapping = static_cast<uint32_t*>(sum)[i];
      wrapping = (add ? wrapping : 0) + int32_t(total);
    } else {
      float& rounded = static_cast<float*>(sum)[i];
      rounded = float((add ? rounded : 0) + total);
    }
  }
}

// Reads element k of row (or column) n of an operand in shared memory through its descriptor. Only
// the 128-byte swizzle, and no swizzle, are modelled.
Terms described_element(uint64_t descriptor, int n, int k, bool transposed, Type type) {
  const bool swizzled = descriptor >> 62 == 1;
  if (!swizzled && descriptor >> 62)
    fail("the layout of wgmma descriptor %#llx is not modelled", (unsigned long long)descriptor);
  const uint32_t start = (descriptor & 0x3fff) * 16;
  const uint32_t leading = (descriptor >> 16 & 0x3fff) * 16,
                 stride = (descriptor >> 32 & 0x3fff) * 16;
  const uint32_t offset = transposed ? n / 64 * leading + n % 64 * 2 + k / 8 * stride + k % 8 * 128
                                     : n / 8 * stride + n % 8 * 128 + k * 2;
  const uint32_t in_squares = n / 8 * stride + k / 8 * leading +
                              (transposed ? n % 8 * 2 + k % 8 * 16 : n % 8 * 16 + k % 8 * 2);
  const uint32_t address = swizzled ? swizzle(start + offset) : start + in_squares;
  uint16_t bits;
  std::memcpy(&bits, shared_pointer(*current->block, address, 2, 2), 2);
  return decode(bits, type);
}

void run_wgmma(void* const* arguments) {
  const Wgmma& first = of_lane<Wgmma>(arguments, 0);
  Terms left[16][16], right[256][16];
  if (first.left_registers) {
    Matrices held;
    for (int lane = 0; lane < 32; ++lane) {
      held.take(lane, of_lane<Wgmma>(arguments, lane).left_registers, false);
    }
    held.decode_into(left, first.type);
  } else {
    const int first_row = current->index.x / 32 % 4 * 16;
    for (int i = 0; i < 16 * 16; ++i) {
      left[i / 16][i % 16] = described_element(first.left_descriptor, first_row + i / 16, i % 16,
                                               first.left_transposed, first.type);
    }
  }
  for (int i = 0; i < first.columns * 16; ++i) {
    right[i / 16][i % 16] = described_element(first.right_descriptor, i / 16, i % 16,
                                              first.right_transposed, first.type);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const Wgmma& own = of_lane<Wgmma>(arguments, lane);
    if (own.right_descriptor != first.right_descriptor) fail("lanes disagree on a descriptor");
    accumulate(own.sum, lane, first.columns, left, right, first.add, first.type);
  }
}

}  // namespace

float widen_half(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return from_bits(sign | 0x7f800000 | rest);
  return from_bits(sign | rest) * 0x1p112f;
}

uint16_t round_to_half(float x) {
  if (std::isnan(x)) return 0x7fff;
  const uint16_t sign = std::signbit(x) ? 0x8000 : 0;
  if (std::fabs(x) >= 65520.f) return sign | 0x7c00;
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  const int steps = int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
  return sign | (((exponent + 14) << 10) + steps);
}

uint16_t round_to_bfloat16(float x) {
  if (std::isnan(x)) return 0x7fff;
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  const uint32_t kept = bits >> 16, dropped = bits & 0xffff;
  return kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  if (mask != 0xffffffff) fail("only shuffles of a whole warp are modelled");
  struct Shuffle {
    uint64_t value, result;
    int source;
  } own{value, 0, source_lane};
  run_together(
      [](void* const* arguments) {
        for (int lane = 0; lane < 32; ++lane) {
          if (auto* each = static_cast<Shuffle*>(arguments[lane])) {
            each->result = of_lane<Shuffle>(arguments, each->source).value;
          }
        }
      },
      &own);
  return own.result;
}

void load_matrices(uint32_t* pairs, const void* row, bool transposed) {
  Move own{pairs, nullptr, row, transposed};
  run_together(
      [](void* const* arguments) {
        Matrices matrices;
        for (int lane = 0; lane < 32; ++lane) {
          std::memcpy(matrices.at[lane / 8][lane % 8], row_of(of_lane<Move>(arguments, lane)), 16);
        }
        for (int lane = 0; lane < 32; ++lane) {
          const Move& move = of_lane<Move>(arguments, lane);
          matrices.give(lane, move.result, move.transposed);
        }
      },
      &own);
}

void store_matrices(void* row, const uint32_t* pairs, bool transposed) {
  Move own{nullptr, pairs, row, transposed};
  run_together(
      [](void* const* arguments) {
        Matrices matrices;
        for (int lane = 0; lane < 32; ++lane) {
          const Move& move = of_lane<Move>(arguments, lane);
          matrices.take(lane, move.pairs, move.transposed);
        }
        for (int lane = 0; lane < 32; ++lane) {
          std::memcpy(row_of(of_lane<Move>(arguments, lane)), matrices.at[lane / 8][lane % 8], 16);
        }
      },
      &own);
}

void transpose_matrices(uint32_t* transposed, const uint32_t* pairs) {
  Move own{transposed, pairs, nullptr, false};
  run_together(
      [](void* const* arguments) {
        Matrices matrices;
        for (int l = 0; l < 32; ++l) matrices.take(l, of_lane<Move>(arguments, l).pairs, false);
        for (int l = 0; l < 32; ++l) matrices.give(l, of_lane<Move>(arguments, l).result, true);
      },
      &own);
}

// Two m16n8 instructions, the second on right[2], right[3] and sum[4] to sum[7].
void mma(void* sum, const uint32_t* left, const uint32_t* right, Type type) {
  struct Mma {
    void* sum;
    const uint32_t *left, *right;
    Type type;
  } own{sum, left, right, type};
  run_together(
      [](void* const* arguments) {
        const Type type = of_lane<Mma>(arguments, 0).type;
        Matrices held;
        Terms left[16][16], right[16][16];
        for (int lane = 0; lane < 32; ++lane) {
          const Mma& each = of_lane<Mma>(arguments, lane);
          held.take(lane, each.left, false);
          for (int i = 0; i < 8; ++i) {
            const int column = i / 4 * 8 + lane / 4, k = i / 2 % 2 * 8 + lane % 4 * 2 + i % 2;
            right[column][k] = decode(each.right[i / 2] >> 16 * (i % 2), type);
          }
        }
        held.decode_into(left, type);
        for (int lane = 0; lane < 32; ++lane) {
          accumulate(of_lane<Mma>(arguments, lane).sum, lane, 16, left, right, true, type);
        }
      },
      &own);
}

void wgmma(const Wgmma& product) { run_together(run_wgmma, const_cast<Wgmma*>(&product)); }

}  // namespace executor
