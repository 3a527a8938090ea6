// Both factors have 8 bits, so an input is three signed digits. That keeps float32's accuracy.
#pragma once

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

// The compiler would keep a register for zero, and eight rows leave none.
INLINE int32x4_t zeros(void) {
  int32x4_t zero;
  __asm__ volatile("movi %0.2d, #0" : "=w"(zero));
  return zero;
}

// Each row is finished at once, or the compiler runs out of registers.
INLINE void add_scaled(enum Coding coding, Floats *sum, int32x4_t part, const Words *x, Floats scale) {
  Floats next = *sum + to_floats(coding, (Integers)part, x) * scale;
  __asm__ volatile("" : "+w"(next));
  *sum = next;
}

INLINE void add_by_sdot(Form form, const Codes codes[2], const Words *const x[], const Floats scales[2],
                        Floats sums[][2]) {
  const int nibbles = nibbles_of(form.coding);
  int8x16_t values[2][2][WORDS_IN_LANE];
  UNROLLED for (int output = 0; output < form.outputs; output++)
    UNROLLED for (int nibble = 0; nibble < nibbles; nibble++)
      UNROLLED for (int word = 0; word < WORDS_IN_LANE; word++)
        values[output][nibble][word] =
            decode(form.coding, (uint8x16_t)codes[output].words[word], nibbles == 2 ? nibble : output);
  UNROLLED for (int row = 0; row < form.rows; row++) {
    int32x4_t parts[2];
    UNROLLED for (int digit = INPUT_BYTES - 1; digit >= 0; digit--) {
      UNROLLED for (int output = 0; output < form.outputs; output++)
        parts[output] = digit == INPUT_BYTES - 1 ? zeros() : parts[output] * 256;
      UNROLLED for (int nibble = 0; nibble < nibbles; nibble++)
        UNROLLED for (int word = 0; word < WORDS_IN_LANE; word += 2) {
          int8x16_t inputs[2];
          load_two(inputs, x[row] + vector_for(form.coding, digit, nibble, word));
          UNROLLED for (int i = 0; i < 2; i++)
            UNROLLED for (int output = 0; output < form.outputs; output++)
              parts[output] = vdotq_s32(parts[output], values[output][nibble][word + i], inputs[i]);
        }
    }
    if (folds_early(form.coding))
      add_scaled(form.coding, sums[row], vpaddq_s32(parts[0], parts[1]), x[row], every_other(scales[0], scales[1], 0));
    else
      UNROLLED for (int output = 0; output < form.outputs; output++)
        add_scaled(form.coding, &sums[row][output], parts[output], x[row], scales[output]);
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

// Gives the same bits as `add_by_sdot`, from inputs that `pair_inputs` has seen.
INLINE void add_by_smmla(Form form, const Codes codes[2], const Words *const x[], const Floats scales[2],
                         Floats sums[][2]) {
  const int nibbles = nibbles_of(form.coding);
  int8x16_t values[LANES][2][2];
  UNROLLED for (int lane = 0; lane < LANES; lane++) {
    uint8x16_t first = vld1q_u8(codes[0].pieces + 16 * lane), second = vld1q_u8(codes[1].pieces + 16 * lane);
    UNROLLED for (int nibble = 0; nibble < nibbles; nibble++)
      UNROLLED for (int half = 0; half < 2; half++)
        values[lane][nibble][half] = nibbles == 2
                                         ? decode(form.coding, zip_halves(first, second, half), nibble)
                                         : (int8x16_t)zip_halves((uint8x16_t)decode(form.coding, first, 0),
                                                                 (uint8x16_t)decode(form.coding, first, 1), half);
  }
  UNROLLED for (int row = 0; row < form.rows; row += 2) {
    int32x4_t four[LANES] = {0};  // each is [output, row]
    UNROLLED for (int digit = INPUT_BYTES - 1; digit >= 0; digit--)
      UNROLLED for (int lane = 0; lane < LANES; lane++) {
        four[lane] *= 256;
        UNROLLED for (int nibble = 0; nibble < nibbles; nibble++) {
          int8x16_t halves[2];
          load_two(halves, x[row + lane / 2] + vector_for(form.coding, digit, nibble, lane % 2 * 2));
          UNROLLED for (int half = 0; half < 2; half++)
            four[lane] = vmmlaq_s32(four[lane], values[lane][nibble][half], halves[half]);
        }
      }
    if (folds_early(form.coding)) {
      const int32x4_t halves[2] = {four[0] + four[1], four[2] + four[3]};
      const int32x4_t of_rows[2] = {vtrn1q_s32(halves[0], halves[1]), vtrn2q_s32(halves[0], halves[1])};
      UNROLLED for (int at = 0; at < 2; at++)
        add_scaled(form.coding, sums[row + at], of_rows[at], x[row + at], every_other(scales[0], scales[1], 0));
      continue;
    }
    uint32x4x4_t lanes = transposed((uint32x4_t)four[0], (uint32x4_t)four[1], (uint32x4_t)four[2], (uint32x4_t)four[3]);
    UNROLLED for (int at = 0; at < 4; at++)
      add_scaled(form.coding, &sums[row + at % 2][at / 2], (int32x4_t)lanes.val[at], x[row + at % 2], scales[at / 2]);
  }
}
#endif

INLINE void add_integer_block(Form form, const Codes codes[2], const Words *const x[], const Floats scales[2],
                              Floats sums[][2]) {
#ifdef PAIRS_ROWS
  if (form.rows % 2 == 0 && form.outputs == 2) {
    add_by_smmla(form, codes, x, scales, sums);
    return;
  }
#endif
  add_by_sdot(form, codes, x, scales, sums);
}
