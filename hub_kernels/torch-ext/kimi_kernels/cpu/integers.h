// Products in integers, which take far fewer instructions than in floats. Without them, cores lag behind their memory.
//
// The inputs that meet one lane of codes share a power of two, which `to_integers` takes out. Their sum is exact.
// Each instruction set's header has its own `Codes` for one vector of sums, order of inputs, and `add_integer_block`.
#pragma once
#include "vectors.h"

#define ROWS_AT_ONCE (LANES == 16 ? 4 : 8)  // of inputs, which share the work of decoding

// What the inner loop is compiled for. It takes `rows` of inputs to one or two `outputs`.
typedef struct { enum Coding coding; int integers, rows, outputs; } Form;

// A word holds eight inputs of one output, or in INT4_ROWS four inputs of two.
INLINE int inputs_in_word(enum Coding coding) { return coding == INT4_ROWS ? 4 : 8; }

// How many of a byte's two codes belong to one output.
INLINE int nibbles_of(enum Coding coding) { return inputs_in_word(coding) / 4; }

// Whether a block's integers for two outputs are folded into one vector, as their floats otherwise are at a row's end.
// On ARM that makes a group of two lanes of INT4_ROWS, which then share their inputs' power of two.
INLINE int folds_early(enum Coding coding) { return LANES == 4 && coding == INT4_ROWS; }

#if LANES > 4 || defined(__ARM_FEATURE_DOTPROD)
#define HAS_INTEGERS 1

// The codes' values as integers, which doubles those of E2M1.
static const int8_t CODE_INTEGERS[][16] = {
    [E2M1] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
    [INT4] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7},
    [INT4_ROWS] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1},
};

#if LANES == 16
#define WORDS_IN_LANE 1
#define INPUT_BITS 15  // without the sign
#define INPUT_BYTES 2
#define WEIGHT_FACTOR 256  // a weight is the upper byte of its 16 bits
#else
#define WORDS_IN_LANE 4                    // a whole group of MXFP4, which is then scaled once
#define INPUT_BITS (LANES == 8 ? 21 : 22)  // the most for which the sums do not overflow
#define INPUT_BYTES 3
#define WEIGHT_FACTOR 1
#endif

// How many vectors `pack_inputs` writes. AVX2's last one undoes its weights' offset. The lanes' scales follow them.
INLINE int packed_vectors(enum Coding coding) {
  return inputs_in_word(coding) * WORDS_IN_LANE * INPUT_BYTES / 4 + (LANES == 8);
}

// Scales the sums of a block whose inputs are at `x`.
INLINE Floats to_floats(enum Coding coding, Integers sums, const Words *x) {
  return __builtin_convertvector(sums, Floats) * (Floats)x[packed_vectors(coding)];
}

#if LANES == 16
#include "integers_avx512.h"
#elif LANES == 8
#include "integers_avx2.h"
#else
#include "integers_arm.h"
#endif

// A lane's scale is a power of two, so a bfloat16 within 2^(INPUT_BITS - 8) of the lane's largest stays exact.
INLINE void to_integers(Words *to, const Floats *planes, enum Coding coding) {
  const int count = inputs_in_word(coding) * WORDS_IN_LANE;
  Integers largest = {0}, rounded[8 * WORDS_IN_LANE];  // as bits, in which NaN is the largest
  UNROLLED for (int j = 0; j < count; j++) largest = larger(largest, (Integers)planes[j] & 0x7fffffff);
#if LANES == 4
  if (folds_early(coding)) largest = larger(largest, (Integers)vrev64q_s32((int32x4_t)largest));
#endif
  // Zeros would get a subnormal scale, which is slow.
  Integers exponent = larger(largest >> 23, ((largest == 0) & 126) + 1);
  Floats to_two = (Floats)((255 - exponent) << 23);  // brings the largest between 2 and 4
  UNROLLED for (int j = 0; j < count; j++) {  // negated, so that `larger` stops what would round up to 2^INPUT_BITS
    Floats shifted = planes[j] * to_two * -(float)(1 << (INPUT_BITS - 2)) + 0x1.8p23f;  // ends in an integer
    rounded[j] = -larger((Integers)shifted - 0x4b400000, (Integers){0} + (1 - (1 << INPUT_BITS)));
  }
  pack_inputs(to, rounded, coding);
  const float step = (coding == E2M1 ? 1.f : 2.f) / WEIGHT_FACTOR / (1 << INPUT_BITS);
  const Floats scale = (Floats)(exponent << 23) * step + (Floats)largest * 0;  // NaN unless finite
  to[packed_vectors(coding)] = (Words)(folds_early(coding) ? every_other(scale, scale, 0) : scale);
#if LANES == 8
  UNROLLED for (int j = 0; j <= packed_vectors(coding); j++) to[j] = in_order_of_codes(to[j]);
#endif
}

#else  // Plain ARMv8 has no dot products.
#define HAS_INTEGERS 0
#endif
