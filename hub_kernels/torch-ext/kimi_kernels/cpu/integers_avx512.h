// Both factors have 16 bits.
#pragma once

typedef Words Codes;

INLINE Codes load_codes(const uint8_t *from) { return *(const Words *)from; }

INLINE Codes load_two_halves(const uint8_t *first, const uint8_t *second) {
  return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)first)),
                                   _mm256_loadu_si256((const void *)second), 1);
}

// Gives planes j and j + 4 in the two halves of each lane. The compiler does once what the four calls share.
INLINE __m512i two_planes(enum Coding coding, Words words, int j) {
  const __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)CODE_INTEGERS[coding]));
#ifdef __AVX512VBMI__  // its indices need no mask, and it clears the lower bytes itself
  Words codes = j < 2 ? words << (8 - 4 * j) : words >> (4 * j - 8);
  return _mm512_maskz_permutexvar_epi8(0xaaaaaaaaaaaaaaaa, (__m512i)codes, table);
#else
  __m512i bytes = _mm512_shuffle_epi8(table, (__m512i)(words >> j % 2 * 4 & 0x0f0f0f0f));
  return j < 2 ? _mm512_slli_epi16(bytes, 8) : (__m512i)((Words)bytes & 0xff00ff00);
#endif
}

// `sum` is zero for the `first`.
INLINE Integers add_products(Integers sum, __m512i a, __m512i b, int first) {
#ifdef __AVX512VNNI__
  if (!first) return (Integers)_mm512_dpwssd_epi32((__m512i)sum, a, b);
#endif
  sum += (Integers)_mm512_madd_epi16(a, b);
  __asm__("" : "+v"(sum));  // or the compiler puts off the additions, and runs out of registers
  return sum;
}

// Pairs the planes as `two_planes` does.
INLINE void pack_inputs(Words *to, const Integers *planes, enum Coding coding) {
  const int half = inputs_in_word(coding) / 2;
  UNROLLED for (int j = 0; j < half; j++) to[j] = ((Words)planes[j] & 0xffff) | (Words)planes[j + half] << 16;
}

INLINE void add_integer_block(Form form, const Codes codes[2], const Words *const x[], const Floats scales[2],
                              Floats sums[][2]) {
  Integers parts[ROWS_AT_ONCE][2] = {0};
  UNROLLED for (int output = 0; output < form.outputs; output++)
    UNROLLED for (int j = 0; j < inputs_in_word(form.coding) / 2; j++) {
      __m512i values = two_planes(form.coding, codes[output], form.coding == INT4_ROWS ? 2 * j + output : j);
      UNROLLED for (int row = 0; row < form.rows; row++)
        parts[row][output] = add_products(parts[row][output], values, (__m512i)x[row][j], !j);
    }
  UNROLLED for (int output = 0; output < form.outputs; output++)
    UNROLLED for (int row = 0; row < form.rows; row++)
      sums[row][output] += to_floats(form.coding, parts[row][output], x[row]) * scales[output];
}
