// What each instruction set does differently: its width, and how it turns 4-bit codes into floats.
//
// A lane holds a word of eight codes. Plane j is the j-th code of every word, so decoding moves nothing between lanes.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define INSTRUCTION_SET "avx512"
#define LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define INSTRUCTION_SET "avx2"
#define LANES 8
#elif defined(__aarch64__)
#include <arm_neon.h>
#define INSTRUCTION_SET "neon"
#define LANES 4
#else
#error "the host kernel needs AVX-512, AVX2 or NEON"
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

enum Coding { E2M1, INT4, INT4_ROWS };  // as in `kimi_hf.ops.codings`

static const float CODE_VALUES[][16] = {
    [E2M1] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6},
    [INT4] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7},
    [INT4_ROWS] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1},
};

#if LANES == 16

typedef Floats Table;

INLINE Table table_for(enum Coding coding) { return *(const Floats *)CODE_VALUES[coding]; }

INLINE Floats plane(enum Coding coding, Table table, Words words, int j) {
  return _mm512_permutexvar_ps((__m512i)(words >> 4 * j), table);  // reads an index's lowest four bits
}

// Each of the first values, for `run` lanes.
INLINE Floats spread(const float *values, int run) {
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps((__m512i)(lane / run), _mm512_castps128_ps512(_mm_loadu_ps(values)));
}

// Products of 16-bit integers take half the instructions, without which a fast host's cores lag behind its memory.
#define HAS_INTEGERS 1

// `two_planes` gives planes j and j + 4 in the two halves of each lane, as 512 times the codes' values. Its table is
// repeated, since an index has more than four bits.
INLINE Table integer_table_for(enum Coding coding) {
  __m512i values = _mm512_cvtps_epi32(2 * table_for(coding));
#if defined(__AVX512VBMI__)
  return (Table)_mm512_broadcast_i32x4(_mm512_cvtepi32_epi8(values));
#else
  return (Table)_mm512_broadcast_i64x4(_mm512_cvtepi32_epi16(_mm512_slli_epi32(values, 8)));
#endif
}

INLINE Words two_planes(Table table, Words words, int j) {
#if defined(__AVX512VBMI__)  // bytes are looked up in half the time; only the upper one of each half is kept
  Words codes = j < 2 ? words << (8 - 4 * j) : words >> (4 * j - 8);
  return (Words)_mm512_maskz_permutexvar_epi8(0xaaaaaaaaaaaaaaaa, (__m512i)codes, (__m512i)table);
#else
  return (Words)_mm512_permutexvar_epi16((__m512i)(words >> 4 * j), (__m512i)table);
#endif
}

// `sum` is zero for the `first`.
INLINE Integers add_products(Integers sum, Words a, Words b, int first) {
#if defined(__AVX512VNNI__)
  if (!first) return (Integers)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#endif
  return sum + (Integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

// In place: `count` planes become half as many vectors of 16-bit integers, paired as in `two_planes`, and then each
// lane's scale. That is a power of two, so a bfloat16 within 2^7 of its lane's largest stays exact.
INLINE void to_integers(Floats *planes, int count) {
  __m512i largest = _mm512_setzero_si512();  // as bits, in which NaN is the largest
  for (int j = 0; j < count; j++) largest = _mm512_max_epi32(largest, (__m512i)((Words)planes[j] & 0x7fffffff));
  __mmask16 some = _mm512_test_epi32_mask(largest, largest);  // zeros would get a subnormal scale, which is slow
  Floats exponent = _mm512_maskz_max_ps(some, _mm512_set1_ps(-126), _mm512_getexp_ps((__m512)largest)) - 14;
  for (int j = 0; j < count / 2; j++) {
    Words halves[2];
    for (int half = 0; half < 2; half++) {
      Floats scaled = _mm512_scalef_ps(planes[j + half * count / 2], -exponent);
      halves[half] = (Words)_mm512_cvtps_epi32(_mm512_min_ps(scaled, _mm512_set1_ps(32767)));
    }
    planes[j] = (Floats)((halves[0] & 0xffff) | halves[1] << 16);
  }
  planes[count / 2] = _mm512_scalef_ps(_mm512_set1_ps(0x1p-9), exponent);
}

#elif LANES == 8

typedef Floats Table;

// The magnitudes, with their own codes mixed in where `plane` will mix in the whole code to set the sign.
INLINE Table table_for(enum Coding coding) {
  return (Floats)(*(const Words *)CODE_VALUES[E2M1] ^ (Words){0, 1, 2, 3, 4, 5, 6, 7} << 28);
}

INLINE Floats plane(enum Coding coding, Table table, Words words, int j) {
  if (coding == E2M1) {
    Words code = words >> 4 * j;
    return (Floats)((Words)_mm256_permutevar8x32_ps(table, (__m256i)code) ^ code << 28);
  }
  Words twos_complement = words ^ (coding == INT4 ? 0x88888888 : 0);
  return _mm256_cvtepi32_ps((__m256i)((Integers)(twos_complement << (28 - 4 * j)) >> 28));
}

INLINE Floats spread(const float *values, int run) {
  return run >= LANES ? _mm256_set1_ps(values[0]) : _mm256_set_m128(_mm_set1_ps(values[1]), _mm_set1_ps(values[0]));
}

#else  // Plain ARMv8, since Kunpeng 920 has no SVE, bfloat16 or i8mm.

// Every code's value fits the upper two bytes of a float.
typedef struct { uint8x16_t low, high; } Table;

INLINE Table table_for(enum Coding coding) {
  uint8x16x4_t bytes = vld4q_u8((const uint8_t *)CODE_VALUES[coding]);
  return (Table){bytes.val[2], bytes.val[3]};
}

// The eight planes of a word share most of this, and the compiler does that part once.
INLINE Floats plane(enum Coding coding, Table table, Words words, int j) {
  uint8x16_t codes = j & 1 ? vshrq_n_u8((uint8x16_t)words, 4) : vandq_u8((uint8x16_t)words, vdupq_n_u8(15));
  uint8x16_t low = vqtbl1q_u8(table.low, codes), high = vqtbl1q_u8(table.high, codes);
  Words halves = (Words)(j & 2 ? vtrn2q_u8(low, high) : vtrn1q_u8(low, high));
  return (Floats)((halves << (j & 4 ? 0 : 16)) & 0xffff0000);
}

INLINE Floats spread(const float *values, int run) { return (Floats)vld1q_dup_f32(values); }

#endif

INLINE Words load_bytes(const uint8_t *from) {
#if LANES == 16
  return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 8
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
  uint32_t four;
  memcpy(&four, from, 4);
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
#endif
}

INLINE Words load_halves(const uint8_t *from) {
#if LANES == 16
  return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8
  return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
  return (Words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
#endif
}

INLINE float sum_of_lanes(Floats x) {
#if LANES == 16
  return _mm512_reduce_add_ps(x);
#elif LANES == 8
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
#else
  return vaddvq_f32((float32x4_t)x);
#endif
}
