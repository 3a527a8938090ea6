// Products in integers, which take far fewer instructions than in floats. Without them, cores lag behind their memory.
//
// The inputs that meet one lane of codes share a power of two, which `to_integers` takes out. Their sum is exact.
// Each instruction set has its own `Codes` for one vector of sums, its own order of inputs, and its own `integer_sums`.
#pragma once
#include "vectors.h"

#define ROWS_AT_ONCE 4  // of inputs, which share the work of decoding

// What the inner loop is compiled for. It takes `rows` of inputs to one or two `outputs`.
typedef struct { enum Coding coding; int integers, rows, outputs; } Form;

// A word holds eight inputs of one output, or in INT4_ROWS four inputs of two.
INLINE int inputs_in_word(enum Coding coding) { return coding == INT4_ROWS ? 4 : 8; }

#if LANES > 4 || defined(__ARM_FEATURE_DOTPROD)
#define HAS_INTEGERS 1

// The codes' values as integers, which doubles those of E2M1.
static const int8_t CODE_INTEGERS[][16] = {
    [E2M1] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
    [INT4] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7},
    [INT4_ROWS] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1},
};

#if LANES > 4  // Both factors have 16 bits.

#define WORDS_IN_LANE 1
#define INPUT_BITS 15      // without the sign
#define INPUT_BYTES 2
#define WEIGHT_FACTOR 256  // a weight is the upper byte of its 16 bits

#if LANES == 16
#define X86(name) _mm512_##name
typedef __m512i Bits;
#else
#define X86(name) _mm256_##name
typedef __m256i Bits;
#endif

typedef Words Codes;

INLINE Codes load_codes(const uint8_t *from) { return *(const Words *)from; }

INLINE Codes load_two_halves(const uint8_t *first, const uint8_t *second) {
#if LANES == 16
  return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)first)),
                                   _mm256_loadu_si256((const void *)second), 1);
#else
  return (Words)_mm256_set_m128i(_mm_loadu_si128((const void *)second), _mm_loadu_si128((const void *)first));
#endif
}

// Gives planes j and j + 4 in the two halves of each lane. The compiler does once what the four calls share.
INLINE Bits two_planes(enum Coding coding, Words words, int j) {
  const __m128i values = _mm_loadu_si128((const void *)CODE_INTEGERS[coding]);
#if LANES == 16
  const Bits table = _mm512_broadcast_i32x4(values);
#else
  const Bits table = _mm256_broadcastsi128_si256(values);
#endif
#if LANES == 16 && defined(__AVX512VBMI__)  // its indices need no mask, and it clears the lower bytes itself
  Words codes = j < 2 ? words << (8 - 4 * j) : words >> (4 * j - 8);
  return _mm512_maskz_permutexvar_epi8(0xaaaaaaaaaaaaaaaa, (Bits)codes, table);
#else
  Bits bytes = X86(shuffle_epi8)(table, (Bits)(words >> j % 2 * 4 & 0x0f0f0f0f));
  return j < 2 ? X86(slli_epi16)(bytes, 8) : (Bits)((Words)bytes & 0xff00ff00);
#endif
}

// `sum` is zero for the `first`.
INLINE Integers add_products(Integers sum, Bits a, Bits b, int first) {
#if LANES == 16 && defined(__AVX512VNNI__)
  if (!first) return (Integers)_mm512_dpwssd_epi32((Bits)sum, a, b);
#elif LANES == 8 && defined(__AVXVNNI__)
  if (!first) return (Integers)_mm256_dpwssd_avx_epi32((Bits)sum, a, b);
#endif
  sum += (Integers)X86(madd_epi16)(a, b);
  __asm__("" : "+v"(sum));  // or the compiler puts off the additions, and runs out of registers
  return sum;
}

// Pairs the planes as `two_planes` does.
INLINE void pack_inputs(Words *to, const Integers *planes, enum Coding coding) {
  const int half = inputs_in_word(coding) / 2;
  UNROLLED for (int j = 0; j < half; j++) to[j] = ((Words)planes[j] & 0xffff) | (Words)planes[j + half] << 16;
}

INLINE void integer_sums(Form form, const Codes codes[2], const Words *const x[], Integers sums[][2]) {
  UNROLLED for (int output = 0; output < form.outputs; output++)
    UNROLLED for (int j = 0; j < inputs_in_word(form.coding) / 2; j++) {
      Bits values = two_planes(form.coding, codes[output], form.coding == INT4_ROWS ? 2 * j + output : j);
      UNROLLED for (int row = 0; row < form.rows; row++)
        sums[row][output] = add_products(sums[row][output], values, (Bits)x[row][j], !j);
    }
}

#else  // Both factors have 8 bits, so an input is three signed digits. That keeps float32's accuracy.

#define WORDS_IN_LANE 4  // a whole group of MXFP4, which is then scaled once
#define INPUT_BITS 22    // 32 products with 12 still fit in a lane
#define INPUT_BYTES 3
#define WEIGHT_FACTOR 1

// A lane's four words are in four vectors, for sdot. `pieces` has each lane's own 16 bytes, for smmla.
typedef struct { uint32x4_t words[WORDS_IN_LANE]; const uint8_t *pieces; } Codes;

INLINE uint32x4x4_t transposed(uint32x4_t a, uint32x4_t b, uint32x4_t c, uint32x4_t d) {
  uint32x4_t even[2] = {vuzp1q_u32(a, b), vuzp1q_u32(c, d)}, odd[2] = {vuzp2q_u32(a, b), vuzp2q_u32(c, d)};
  return (uint32x4x4_t){{vuzp1q_u32(even[0], even[1]), vuzp1q_u32(odd[0], odd[1]), vuzp2q_u32(even[0], even[1]),
                         vuzp2q_u32(odd[0], odd[1])}};
}

INLINE Codes codes_of(uint32x4x4_t words, const uint8_t *pieces) {
  return (Codes){{words.val[0], words.val[1], words.val[2], words.val[3]}, pieces};
}

INLINE Codes load_codes(const uint8_t *from) { return codes_of(vld4q_u32((const uint32_t *)from), from); }

INLINE Codes load_two_halves(const uint8_t *first, const uint8_t *second) {
  const Words *a = (const Words *)first, *b = (const Words *)second;
  return codes_of(transposed((uint32x4_t)a[0], (uint32x4_t)a[1], (uint32x4_t)b[0], (uint32x4_t)b[1]), NULL);
}

INLINE int8x16_t decode(enum Coding coding, uint8x16_t bytes, int upper) {
  return vqtbl1q_s8(vld1q_s8(CODE_INTEGERS[coding]), upper ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15)));
}

// How many of a byte's two codes belong to one output.
INLINE int nibbles_of(enum Coding coding) { return inputs_in_word(coding) / 4; }

// Which vector of inputs meets the lower or upper nibbles of a word. Digit 0 is the lowest.
INLINE int vector_for(enum Coding coding, int digit, int nibble, int word) {
  return (digit * nibbles_of(coding) + nibble) * WORDS_IN_LANE + word;
}

INLINE void pack_inputs(Words *to, const Integers *planes, enum Coding coding) {
  for (int word = 0, nibbles = nibbles_of(coding); word < WORDS_IN_LANE; word++)
    for (int nibble = 0; nibble < nibbles; nibble++) {
      uint8x16_t digits[4];  // of the inputs that meet the word's four bytes
      UNROLLED for (int byte = 0; byte < 4; byte++)
        digits[byte] = (uint8x16_t)((planes[(4 * word + byte) * nibbles + nibble] + 0x8080) ^ 0x8080);
      uint16x8_t even[2], odd[2];
      UNROLLED for (int i = 0; i < 2; i++) {
        even[i] = (uint16x8_t)vtrn1q_u8(digits[2 * i], digits[2 * i + 1]);
        odd[i] = (uint16x8_t)vtrn2q_u8(digits[2 * i], digits[2 * i + 1]);
      }
      to[vector_for(coding, 0, nibble, word)] = (Words)vtrn1q_u16(even[0], even[1]);
      to[vector_for(coding, 1, nibble, word)] = (Words)vtrn1q_u16(odd[0], odd[1]);
      to[vector_for(coding, 2, nibble, word)] = (Words)vtrn2q_u16(even[0], even[1]);
    }
}

INLINE void load_two(int8x16_t to[2], const Words *from) {
  int8x16_t first = (int8x16_t)from[0], second = (int8x16_t)from[1];
  __asm__("" : "+w"(first), "+w"(second));  // keeps the loads together, so that they become one
  to[0] = first, to[1] = second;
}

INLINE void sums_by_sdot(Form form, const Codes codes[2], const Words *const x[], Integers sums[][2]) {
  const int nibbles = nibbles_of(form.coding);
  int8x16_t values[2][2][WORDS_IN_LANE];
  UNROLLED for (int output = 0; output < form.outputs; output++)
    UNROLLED for (int nibble = 0; nibble < nibbles; nibble++)
      UNROLLED for (int word = 0; word < WORDS_IN_LANE; word++)
        values[output][nibble][word] =
            decode(form.coding, (uint8x16_t)codes[output].words[word], nibbles == 2 ? nibble : output);
  UNROLLED for (int row = 0; row < form.rows; row++)
    UNROLLED for (int digit = INPUT_BYTES - 1; digit >= 0; digit--) {
      UNROLLED for (int output = 0; output < form.outputs; output++) sums[row][output] *= 256;
      UNROLLED for (int nibble = 0; nibble < nibbles; nibble++)
        UNROLLED for (int word = 0; word < WORDS_IN_LANE; word += 2) {
          int8x16_t inputs[2];
          load_two(inputs, x[row] + vector_for(form.coding, digit, nibble, word));
          UNROLLED for (int i = 0; i < 2; i++)
            UNROLLED for (int output = 0; output < form.outputs; output++)
              sums[row][output] =
                  (Integers)vdotq_s32((int32x4_t)sums[row][output], values[output][nibble][word + i], inputs[i]);
        }
    }
}

#if defined(__ARM_FEATURE_MATMUL_INT8)
// smmla multiplies eight weights of two outputs by eight inputs of two rows, so it takes rows in pairs.
#define PAIRS_ROWS 1

// The first row gets both rows' inputs for lanes 0 and 1, and the second those for lanes 2 and 3.
INLINE void pair_inputs(Words *first, Words *second, enum Coding coding) {
  for (int at = 0; at < vector_for(coding, INPUT_BYTES, 0, 0); at += WORDS_IN_LANE) {
    uint32x4x4_t halves[2];
    UNROLLED for (int half = 0; half < 2; half++) {
      const Words *a = first + at + 2 * half, *b = second + at + 2 * half;
      halves[half] = transposed((uint32x4_t)a[0], (uint32x4_t)a[1], (uint32x4_t)b[0], (uint32x4_t)b[1]);
    }
    UNROLLED for (int lane = 0; lane < LANES; lane++)
      UNROLLED for (int half = 0; half < 2; half++)
        (lane < 2 ? first : second)[at + lane % 2 * 2 + half] = (Words)halves[half].val[lane];
  }
}

INLINE uint8x16_t zip_halves(uint8x16_t a, uint8x16_t b, int upper) {
  return (uint8x16_t)(upper ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b) : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

// Gives the same integers as `sums_by_sdot`, from inputs that `pair_inputs` has seen.
INLINE void sums_by_smmla(Form form, const Codes codes[2], const Words *const x[], Integers sums[][2]) {
  const int nibbles = nibbles_of(form.coding);
  int32x4_t squares[ROWS_AT_ONCE / 2][LANES] = {0};  // each is [output, row]
  UNROLLED for (int lane = 0; lane < LANES; lane++) {
    uint8x16_t first = vld1q_u8(codes[0].pieces + 16 * lane), second = vld1q_u8(codes[1].pieces + 16 * lane);
    int8x16_t values[2][2];
    UNROLLED for (int nibble = 0; nibble < nibbles; nibble++)
      UNROLLED for (int half = 0; half < 2; half++)
        values[nibble][half] = nibbles == 2 ? decode(form.coding, zip_halves(first, second, half), nibble)
                                            : (int8x16_t)zip_halves((uint8x16_t)decode(form.coding, first, 0),
                                                                    (uint8x16_t)decode(form.coding, first, 1), half);
    UNROLLED for (int digit = INPUT_BYTES - 1; digit >= 0; digit--)
      UNROLLED for (int pair = 0; pair < form.rows / 2; pair++) {
        squares[pair][lane] *= 256;
        UNROLLED for (int nibble = 0; nibble < nibbles; nibble++) {
          int8x16_t halves[2];
          load_two(halves, x[2 * pair + lane / 2] + vector_for(form.coding, digit, nibble, lane % 2 * 2));
          UNROLLED for (int half = 0; half < 2; half++)
            squares[pair][lane] = vmmlaq_s32(squares[pair][lane], values[nibble][half], halves[half]);
        }
      }
  }
  UNROLLED for (int pair = 0; pair < form.rows / 2; pair++) {
    const int32x4_t *four = squares[pair];
    uint32x4x4_t lanes = transposed((uint32x4_t)four[0], (uint32x4_t)four[1], (uint32x4_t)four[2], (uint32x4_t)four[3]);
    UNROLLED for (int at = 0; at < 4; at++) sums[2 * pair + at % 2][at / 2] = (Integers)lanes.val[at];
  }
}
#endif

INLINE void integer_sums(Form form, const Codes codes[2], const Words *const x[], Integers sums[][2]) {
#ifdef PAIRS_ROWS
  if (form.rows % 2 == 0 && form.outputs == 2) {
    sums_by_smmla(form, codes, x, sums);
    return;
  }
#endif
  sums_by_sdot(form, codes, x, sums);
}

#endif

// How many vectors `pack_inputs` writes. The lanes' scales follow them.
INLINE int packed_vectors(enum Coding coding) { return inputs_in_word(coding) * WORDS_IN_LANE * INPUT_BYTES / 4; }

// A lane's scale is a power of two, so a bfloat16 within 2^(INPUT_BITS - 8) of the lane's largest stays exact.
INLINE void to_integers(Words *to, const Floats *planes, enum Coding coding) {
  const int count = inputs_in_word(coding) * WORDS_IN_LANE;
  Integers largest = {0}, rounded[8 * WORDS_IN_LANE];  // as bits, in which NaN is the largest
  UNROLLED for (int j = 0; j < count; j++) largest = larger(largest, (Integers)planes[j] & 0x7fffffff);
  // Zeros would get a subnormal scale, which is slow.
  Integers exponent = larger(largest >> 23, ((largest == 0) & 126) + 1);
  Floats to_two = (Floats)((255 - exponent) << 23);  // brings the largest between 2 and 4
  UNROLLED for (int j = 0; j < count; j++) {  // negated, so that `larger` stops what would round up to 2^INPUT_BITS
    Floats shifted = planes[j] * to_two * -(float)(1 << (INPUT_BITS - 2)) + 0x1.8p23f;  // ends in an integer
    rounded[j] = -larger((Integers)shifted - 0x4b400000, (Integers){0} + (1 - (1 << INPUT_BITS)));
  }
  pack_inputs(to, rounded, coding);
  const float step = (coding == E2M1 ? 1.f : 2.f) / WEIGHT_FACTOR / (1 << INPUT_BITS);
  to[packed_vectors(coding)] = (Words)((Floats)(exponent << 23) * step + (Floats)largest * 0);  // NaN unless finite
}

#else  // Plain ARMv8 has no dot products.
#define HAS_INTEGERS 0
#endif
