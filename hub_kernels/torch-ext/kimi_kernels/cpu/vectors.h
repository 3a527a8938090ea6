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
#define UNROLLED _Pragma("GCC unroll 32")

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

enum Coding { E2M1, INT4, INT4_ROWS };  // as in experts.py
enum Type { NONE, EXPONENT, BFLOAT16, FLOAT16, FLOAT32 };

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

// Gives each of the first values to `run` lanes.
INLINE Floats spread(const float *values, int run) {
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps((__m512i)(lane / run), _mm512_castps128_ps512(_mm_loadu_ps(values)));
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
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7};
  if (run == 1) return *(const Floats *)values;
  if (run >= LANES) return _mm256_set1_ps(values[0]);
  return _mm256_permutevar8x32_ps(_mm256_castps128_ps256(_mm_loadu_ps(values)), (__m256i)(lane / run));
}

#else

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

INLINE Floats spread(const float *values, int run) {
  float32x4_t four = vld1q_f32(values);
  return (Floats)(run == 1 ? four : run == 2 ? vzip1q_f32(four, four) : vld1q_dup_f32(values));
}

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

// Gives the even lanes of `a` and then those of `b`, or the odd ones.
INLINE Floats every_other(Floats a, Floats b, int odd) {
#if LANES == 16
  const Integers even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)(even + odd), b);
#elif LANES == 8
  Floats by_half = odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
  return (Floats)_mm256_permute4x64_pd((__m256d)by_half, 0xd8);
#else
  return (Floats)(odd ? vuzp2q_f32((float32x4_t)a, (float32x4_t)b) : vuzp1q_f32((float32x4_t)a, (float32x4_t)b));
#endif
}

// Gives the sums of neighbouring lanes: those of `a` in the lower half, and those of `b` in the upper.
INLINE Floats fold(Floats a, Floats b) {
#if LANES == 16
  return every_other(a, b, 0) + every_other(a, b, 1);
#elif LANES == 8
  return (Floats)_mm256_permute4x64_pd((__m256d)(_mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd)), 0xd8);
#else
  return (Floats)vpaddq_f32((float32x4_t)a, (float32x4_t)b);
#endif
}

INLINE Floats lower_halves(Floats a, Floats b) {
#if LANES == 16
  return _mm512_shuffle_f32x4(a, b, 0x44);
#elif LANES == 8
  return _mm256_permute2f128_ps(a, b, 0x20);
#else
  return (Floats)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
#endif
}

INLINE Integers larger(Integers a, Integers b) {
#if LANES == 16
  return (Integers)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif LANES == 8
  return (Integers)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
  return (Integers)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
#endif
}

INLINE Floats where(Integers condition, Floats yes, Floats no) {
  return (Floats)((condition & (Integers)yes) | (~condition & (Integers)no));
}

INLINE int size_of(enum Type type) { return type == EXPONENT ? 1 : type == FLOAT32 ? 4 : 2; }

INLINE Floats load_floats(const uint8_t *from, enum Type type) {
  if (type == FLOAT32) return *(const Floats *)from;
  if (type == EXPONENT)  // zero stands for 2^-127, a subnormal
    return (Floats)larger((Integers)(load_bytes(from) << 23), (Integers){0} + (1 << 22));
  Words halves = load_halves(from), size = halves & 0x7fff;
  if (type == BFLOAT16) return (Floats)(halves << 16);
  Words normal = (size << 13) + (112 << 23) + ((Words)(size >= 0x7c00) & 112 << 23);
  Floats magnitude = where(size < 0x400, __builtin_convertvector((Integers)size, Floats) * 0x1p-24f, (Floats)normal);
  return (Floats)((Words)magnitude | (halves & 0x8000) << 16);
}
