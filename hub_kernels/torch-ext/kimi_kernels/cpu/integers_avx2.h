// Both factors have 8 bits, so an input is three signed digits. One factor must be unsigned, so weights have an offset.
#pragma once

#ifdef __AVXVNNI__
#define BASE 256
#else
#define BASE 160  // No digit exceeds 82, so 16 products with 24 fit in 16 bits. So does the base's square.
#endif

// Shuffles are cheap only within halves, which leaves the even lanes in the lower half, and the odd in the upper.
typedef struct { Words words[WORDS_IN_LANE]; } Codes;

INLINE Words in_order_of_codes(Words lanes) {
  return (Words)_mm256_permutevar8x32_epi32((__m256i)lanes, (__m256i)(Integers){0, 2, 4, 6, 1, 3, 5, 7});
}

// The weights of one output, in the order of the inputs' vectors.
typedef struct { __m256i vectors[2 * WORDS_IN_LANE]; } Weights;

INLINE Codes load_two_halves(const uint8_t *first, const uint8_t *second) {
  const Words *a = (const Words *)first, *b = (const Words *)second;
  const __m256i pieces[4] = {(__m256i)a[0], (__m256i)a[1], (__m256i)b[0], (__m256i)b[1]};
  Codes codes;
  UNROLLED for (int half = 0; half < 2; half++) {
    __m256i pairs[2];
    UNROLLED for (int i = 0; i < 2; i++)
      pairs[i] = half ? _mm256_unpackhi_epi32(pieces[2 * i], pieces[2 * i + 1])
                      : _mm256_unpacklo_epi32(pieces[2 * i], pieces[2 * i + 1]);
    codes.words[2 * half] = (Words)_mm256_unpacklo_epi64(pairs[0], pairs[1]);
    codes.words[2 * half + 1] = (Words)_mm256_unpackhi_epi64(pairs[0], pairs[1]);
  }
  return codes;
}

INLINE Codes load_codes(const uint8_t *from) { return load_two_halves(from, from + 2 * sizeof(Words)); }

INLINE int offset_of(enum Coding coding) { return coding == E2M1 ? 12 : 8; }

INLINE int weight_vectors(enum Coding coding) { return nibbles_of(coding) * WORDS_IN_LANE; }

INLINE Weights decode(enum Coding coding, Codes codes, int output) {
  const __m128i values = _mm_loadu_si128((const void *)CODE_INTEGERS[coding]);
  const __m256i table = _mm256_broadcastsi128_si256(_mm_add_epi8(values, _mm_set1_epi8(offset_of(coding))));
  Weights weights;
  UNROLLED for (int j = 0, nibbles = nibbles_of(coding); j < weight_vectors(coding); j++) {
    __m256i nibble = (__m256i)(codes.words[j / nibbles] >> 4 * (nibbles == 2 ? j % 2 : output) & 0x0f0f0f0f);
    weights.vectors[j] = coding == INT4 ? nibble : _mm256_shuffle_epi8(table, nibble);
  }
  return weights;
}

// Takes the lowest digit off `rest`.
INLINE Integers take_digit(Integers *rest) {
  const Integers whole = *rest;
  if (BASE == 256) *rest = (whole + 128) >> 8;
  else *rest = (Integers)_mm256_cvtps_epi32(__builtin_convertvector(whole, Floats) * (1.f / BASE));
  return whole - *rest * BASE;
}

INLINE void pack_inputs(Words *to, const Integers *planes, enum Coding coding) {
  Integers total = {0};
  for (int j = 0, nibbles = nibbles_of(coding); j < weight_vectors(coding); j++) {
    Words digits[INPUT_BYTES] = {0};  // of the inputs that meet a word's four bytes
    UNROLLED for (int byte = 0; byte < 4; byte++) {
      Integers rest = planes[(j / nibbles * 4 + byte) * nibbles + j % nibbles];
      total += rest;
      UNROLLED for (int digit = 0; digit < INPUT_BYTES; digit++)
        digits[digit] |= ((Words)(digit < INPUT_BYTES - 1 ? take_digit(&rest) : rest) & 0xff) << 8 * byte;
    }
    UNROLLED for (int digit = 0; digit < INPUT_BYTES; digit++) *to++ = digits[digit];
  }
  *to = (Words)(total * -offset_of(coding));
}

INLINE Integers sums_of_row(enum Coding coding, const Weights *weights, const Words *x) {
  const int count = weight_vectors(coding);
  __m256i sums[INPUT_BYTES] = {0};  // of each digit
  UNROLLED for (int j = 0; j < count; j++)
    UNROLLED for (int digit = 0; digit < INPUT_BYTES; digit++) {
      const __m256i inputs = (__m256i)x[j * INPUT_BYTES + digit];
#ifdef __AVXVNNI__
      sums[digit] = _mm256_dpbusd_avx_epi32(sums[digit], weights->vectors[j], inputs);
#else
      const __m256i products = _mm256_maddubs_epi16(weights->vectors[j], inputs);
      sums[digit] = j ? _mm256_add_epi16(sums[digit], products) : products;
      __asm__("" : "+x"(sums[digit]));  // or the compiler puts off the additions, and runs out of registers
#endif
    }
  Words total = x[count * INPUT_BYTES];  // it may wrap on the way
  UNROLLED for (int digit = 0, place = 1; digit < INPUT_BYTES; digit++, place *= BASE)
    if (BASE == 256) total += (Words)sums[digit] << 8 * digit;
    else total += (Words)_mm256_madd_epi16(sums[digit], _mm256_set1_epi16(place));
  return (Integers)total;
}

// One output goes through all rows before the next is decoded, and each row is finished at once, to spare registers.
INLINE void add_integer_block(Form form, const Codes codes[2], const Words *const x[], const Floats scales[2],
                              Floats sums[][2]) {
  const __m256i back = (__m256i)(Integers){0, 4, 1, 5, 2, 6, 3, 7};
  UNROLLED for (int output = 0; output < form.outputs; output++) {
    const Weights weights = decode(form.coding, codes[output], output);
    // Sums of whole blocks may stay in the codes' order, since all their lanes are added up.
    const Floats scale = form.outputs == 2 ? (Floats)in_order_of_codes((Words)scales[output]) : scales[output];
    UNROLLED for (int row = 0; row < form.rows; row++) {
      const Words *inputs = x[row];
      __asm__ volatile("" : "+r"(inputs));  // or the compiler keeps them for the other output
      Floats part = to_floats(form.coding, sums_of_row(form.coding, &weights, inputs), inputs);
      if (form.outputs == 1) part = _mm256_permutevar8x32_ps(part, back);
      Floats sum = sums[row][output] + part * scale;
      __asm__ volatile("" : "+x"(sum));  // or it puts this off
      sums[row][output] = sum;
    }
  }
}
