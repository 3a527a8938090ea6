// A block is the inputs that make one vector of sums. Rows of weights can be as short as a block and a half, so all
// that is done once for a row is done for a batch of them: widening their scales, and adding up their lanes.
#include "products.h"

#include "integers.h"

#define UNIT 32          // inputs to a scale, once scales are widened
#define READ_AHEAD 8192  // bytes
#define LINE 64
#define OVERRUN 128  // bytes by which a ragged row may be read beyond its end

INLINE void widen_as(float *to, const uint8_t *from, int count, enum Type type) {
  const int whole = count / LANES;
#pragma GCC unroll 4
  for (int i = 0; i < whole; i++) ((Floats *)to)[i] = load_floats(from + (size_t)i * LANES * size_of(type), type);
  if (count % LANES == 0) return;
  uint8_t last[sizeof(Floats)] = {0};
  memcpy(last, from + whole * LANES * size_of(type), count % LANES * size_of(type));
  ((Floats *)to)[whole] = load_floats(last, type);
  for (int i = count; i % LANES; i++) to[i] = 0;
}

void widen(float *to, const uint8_t *from, int count, enum Type type) {
  if (type == EXPONENT) widen_as(to, from, count, EXPONENT);
  else if (type == BFLOAT16) widen_as(to, from, count, BFLOAT16);
  else if (type == FLOAT16) widen_as(to, from, count, FLOAT16);
  else widen_as(to, from, count, FLOAT32);
}

INLINE int inputs_in_lane(Form form) {
#if HAS_INTEGERS
  if (form.integers) return inputs_in_word(form.coding) * WORDS_IN_LANE;
#endif
  return inputs_in_word(form.coding);
}

INLINE int inputs_in_block(Form form) { return inputs_in_lane(form) * LANES; }

// How many vectors a block takes in a row that is laid out.
INLINE int vectors_in_block(Form form) {
#if HAS_INTEGERS
  if (form.integers) return packed_vectors(form.coding) + 1;
#endif
  return inputs_in_lane(form);
}

// Rows that end in half a block, as those of 192 inputs do, share one: the inputs are in both of its halves.
INLINE int ends_in_half(Form form, int inputs) {
  return form.integers && form.coding != INT4_ROWS && inputs % inputs_in_block(form) == inputs_in_block(form) / 2;
}

INLINE int whole_blocks(Form form, int inputs) {
  return blocks_of(inputs, inputs_in_block(form)) - ends_in_half(form, inputs);
}

INLINE void lay_out_as(Form form, int inputs, float *row, int first, float values[CHUNK]) {
  const int count = inputs_in_lane(form), step = inputs_in_block(form);
  for (int at = 0; at < CHUNK && first + at < inputs; at += step) {
    if (first + at + step > inputs && ends_in_half(form, inputs))
      memcpy(values + at + step / 2, values + at, step / 2 * sizeof(float));
    Floats planes[CHUNK / LANES], next[CHUNK / LANES];
    UNROLLED for (int j = 0; j < count; j++) planes[j] = ((const Floats *)(values + at))[j];
    UNROLLED for (int round = 0; round < __builtin_ctz(count); round++) {
      UNROLLED for (int j = 0; j < count; j++)
        next[j] = every_other(planes[2 * j % count], planes[2 * j % count + 1], 2 * j / count);
      UNROLLED for (int j = 0; j < count; j++) planes[j] = next[j];
    }
    Words *to = (Words *)row + (first + at) / step * vectors_in_block(form);
#if HAS_INTEGERS
    if (form.integers) to_integers(to, planes, form.coding);
#endif
    if (!form.integers) memcpy(to, planes, count * sizeof(Floats));
  }
}

// Calls `function` with a form whose coding and kind of products are constants.
#define WITH_CODING(function, coding, integers, ...)                         \
  ((coding) == E2M1   ? function((Form){E2M1, integers}, __VA_ARGS__)        \
   : (coding) == INT4 ? function((Form){INT4, integers}, __VA_ARGS__)        \
                      : function((Form){INT4_ROWS, integers}, __VA_ARGS__))
#define WITH_FORM(function, shape, ...)                                                             \
  (HAS_INTEGERS && (shape)->narrow ? WITH_CODING(function, (shape)->format.coding, 1, __VA_ARGS__) \
                                   : WITH_CODING(function, (shape)->format.coding, 0, __VA_ARGS__))

void lay_out(const Shape *shape, float *row, int first, float values[CHUNK]) {
  for (int i = shape->inputs - first; i < CHUNK; i++) values[i] = 0;
  WITH_FORM(lay_out_as, shape, shape->inputs, row, first, values);
}

// Adds the products of a block of two outputs to the sums of each row. A form of one output takes half a block of each.
INLINE void add_block(Form form, const uint8_t *first, const uint8_t *second, const Words *const x[],
                      const Floats scales[2], Floats sums[][2]) {
#if HAS_INTEGERS
  if (form.integers) {
    Codes codes[2];
    if (form.outputs == 1) codes[0] = load_two_halves(first, second);
    else codes[0] = load_codes(first), codes[1] = load_codes(second);
    add_integer_block(form, codes, x, scales, sums);
    return;
  }
#endif
  Floats parts[ROWS_AT_ONCE][2] = {0};
  const Words words[2] = {*(const Words *)first, *(const Words *)second};
  UNROLLED for (int j = 0; j < inputs_in_word(form.coding); j++)
    UNROLLED for (int output = 0; output < 2; output++) {
      const int nibble = form.coding == INT4_ROWS ? 2 * j + output : j;
      Floats values = plane(form.coding, table_for(form.coding), words[output], nibble);
      UNROLLED for (int row = 0; row < form.rows; row++) parts[row][output] += values * (Floats)x[row][j];
    }
  UNROLLED for (int output = 0; output < 2; output++)
    UNROLLED for (int row = 0; row < form.rows; row++) sums[row][output] += parts[row][output] * scales[output];
}

INLINE void prefetch(const uint8_t *from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += LINE) __builtin_prefetch(from + at, 0, 2);
}

typedef struct {
  const uint8_t *codes, *tile_end;
  const uint8_t *last_safe;  // later codes are copied to `spare`, since a ragged row is read beyond its end
  uint8_t *spare;
  const float *scales;  // [outputs, scale_stride]: one for each UNIT of inputs
  int scale_stride, inputs, outputs;
  const uint8_t *later_scales;  // each pair of outputs fetches `later_bytes` of them; a burst would stall the codes
  size_t later_bytes;
  const Words *x[ROWS_AT_ONCE];
  Floats sums[ROWS_AT_ONCE][BATCH / 2];  // a vector has those of two outputs, one in each half
} Batch;

INLINE void multiply_batch_as(Form form, Batch *batch) {
  const int inputs = batch->inputs, step = inputs_in_block(form), blocks = whole_blocks(form, inputs);
  const int bytes = form.coding == INT4_ROWS ? step : step / 2, run = UNIT / inputs_in_lane(form);
  const size_t second = form.coding == INT4_ROWS ? 0 : inputs / 2, second_scales = batch->scale_stride;
  for (int pair = 0, pairs = batch->outputs / 2; pair < pairs; pair++) {
    const uint8_t *codes = batch->codes + (size_t)pair * inputs;
    // What follows the tile is another thread's.
    const uint8_t *last = batch->tile_end - inputs, *ahead = last - codes < READ_AHEAD ? last : codes + READ_AHEAD;
    if (batch->later_bytes) prefetch(batch->later_scales + pair * batch->later_bytes, batch->later_bytes);
    if (__builtin_expect(codes > batch->last_safe, 0)) codes = memcpy(batch->spare, codes, inputs);
    const float *scales = batch->scales + 2 * pair * second_scales;
    const Words *x[ROWS_AT_ONCE];
    UNROLLED for (int row = 0; row < form.rows; row++) x[row] = batch->x[row];

    Floats sums[ROWS_AT_ONCE][2] = {0};
    for (int block = 0; block < blocks; block++, codes += bytes, ahead += step) {
      UNROLLED for (int line = 0; line < step; line += LINE) __builtin_prefetch(ahead + line, 0, 2);
      const float *own = scales + (size_t)block * step / UNIT;
      add_block(form, codes, codes + second, x, (Floats[2]){spread(own, run), spread(own + second_scales, run)}, sums);
      UNROLLED for (int row = 0; row < form.rows; row++) x[row] += vectors_in_block(form);
    }
    if (!form.integers || !folds_early(form.coding))
      UNROLLED for (int row = 0; row < form.rows; row++) sums[row][0] = fold(sums[row][0], sums[row][1]);

    if (ends_in_half(form, inputs)) {
      prefetch(ahead, step / 2);
      scales += blocks * step / UNIT;
      const Floats scale[2] = {lower_halves(spread(scales, run), spread(scales + second_scales, run))};
      add_block((Form){form.coding, form.integers, form.rows, 1}, codes, codes + second, x, scale, sums);
    }
    UNROLLED for (int row = 0; row < form.rows; row++) batch->sums[row][pair] = sums[row][0];
  }
}

// Rows go through the inner loop in powers of two. Floats have no registers for more than four.
INLINE int most_rows(Form form) { return form.integers ? ROWS_AT_ONCE : 4; }

INLINE void multiply_batch(Form form, int rows, Batch *batch) {
  if (rows == 1) multiply_batch_as((Form){form.coding, form.integers, 1, 2}, batch);
  else if (rows == 2) multiply_batch_as((Form){form.coding, form.integers, 2, 2}, batch);
  else if (rows == 4 || most_rows(form) == 4) multiply_batch_as((Form){form.coding, form.integers, 4, 2}, batch);
  else multiply_batch_as((Form){form.coding, form.integers, ROWS_AT_ONCE, 2}, batch);
}

// Gives a batch a scale for each UNIT of inputs, and a factor for each output. A row's only scale is such a factor.
static void widen_scales(const Shape *shape, Matrix matrix, int first, int outputs, float *scales, float *factors) {
  const Format format = shape->format;
  const int units = blocks_of(shape->inputs, UNIT), groups = blocks_of(shape->inputs, format.group);
  const uint8_t *stored = matrix.scales + (size_t)first * groups * size_of(format.scale_type);
  for (int i = 0; i < BATCH; i++) factors[i] = 1;
  const int wide = groups > 1 && groups < units;  // whether a scale stands for several units
  float of_groups[wide ? BATCH * groups + LANES : 1];
  widen(groups == 1 ? factors : wide ? of_groups : scales, stored, outputs * groups, format.scale_type);
  if (format.row_scale_type) {
    float more[BATCH] = {0};
    widen(more, matrix.row_scales + first * size_of(format.row_scale_type), outputs, format.row_scale_type);
    for (int i = 0; i < BATCH; i++) factors[i] *= more[i];
  }
  if (groups == 1) return;
  // Whole vectors are written, and the next group overwrites what is too much.
  for (int output = 0, run = format.group / UNIT; wide && output < outputs; output++) {
    const float *scale = of_groups + output * groups;
    for (int unit = 0, group_end = run; unit < units;) {
      *(Floats *)(scales + output * units + unit) = *scale - (Floats){0};
      if ((unit += LANES) >= group_end) unit = group_end, group_end += run, scale++;
    }
  }
  *(Floats *)(scales + outputs * units) = (Floats){0};  // for the end of a ragged row
}

static void add_lanes(float *out, const Floats sums[BATCH / 2], const float factors[BATCH]) {
  Floats folded[BATCH / 2];
  UNROLLED for (int i = 0; i < BATCH / 2; i++) folded[i] = sums[i];
  UNROLLED for (int round = 1; round < __builtin_ctz(LANES); round++)
    UNROLLED for (int i = 0; i < BATCH / 2 >> round; i++) folded[i] = fold(folded[2 * i], folded[2 * i + 1]);
  UNROLLED for (int i = 0; i < BATCH / LANES; i++) ((Floats *)out)[i] = folded[i] * ((const Floats *)factors)[i];
}

void multiply(const Shape *shape, const Tile *tile) {
  const Form form = {shape->format.coding, HAS_INTEGERS && shape->narrow};
  const int inputs = shape->inputs, units = blocks_of(inputs, UNIT), groups = blocks_of(inputs, shape->format.group);
  const size_t scale_bytes = groups * size_of(shape->format.scale_type);
  const uint8_t *start = codes_at(tile->matrix, shape, tile->first), *end = codes_at(tile->matrix, shape, tile->end);
  const int lead = blocks_of(2 * READ_AHEAD / inputs + 1, BATCH) * BATCH;  // outputs by which scales are fetched early
  prefetch(tile->matrix.scales + tile->first * scale_bytes, smaller(tile->end - tile->first, lead) * scale_bytes);
  prefetch(start, end - start < READ_AHEAD ? end - start : READ_AHEAD);

  const int ragged = inputs % inputs_in_block(form) && !ends_in_half(form, inputs);
  uint8_t spare[ragged ? inputs + OVERRUN : 1];  // nothing may be read beyond a matrix, which can end a mapping
  float scales[BATCH * units + LANES], factors[BATCH];
  for (int unit = 0; groups == 1 && unit < units + LANES; unit++) scales[unit] = 1;
  const uint8_t *last_safe = codes_at(tile->matrix, shape, shape->outputs) - (ragged ? inputs + OVERRUN : 0);
  Batch batch = {NULL, end, last_safe, spare, scales, groups == 1 ? 0 : units, inputs};

  for (int first_row = 0, rows; first_row < tile->count; first_row += rows) {
    for (rows = most_rows(form); rows > tile->count - first_row;) rows /= 2;
    for (int row = 0; row < rows; row++) batch.x[row] = (const Words *)tile->x[first_row + row];
#ifdef PAIRS_ROWS
    const int pairing = form.integers && rows > 1, vectors = vectors_in_block(form);
    Words paired[rows][pairing ? blocks_of(inputs, inputs_in_block(form)) * vectors : 1];
    for (int row = 0; pairing && row < rows; row++)
      batch.x[row] = memcpy(paired[row], batch.x[row], sizeof paired[row]);
    for (int row = 0; pairing && row < rows; row += 2)
      for (int block = 0; block < whole_blocks(form, inputs); block++)
        pair_inputs(paired[row] + block * vectors, paired[row + 1] + block * vectors, form.coding);
#endif
    for (int first = tile->first; first < tile->end; first += BATCH) {
      batch.codes = codes_at(tile->matrix, shape, first), batch.outputs = smaller(tile->end - first, BATCH);
      batch.later_scales = tile->matrix.scales + (first + lead) * scale_bytes;
      batch.later_bytes = !first_row && first + lead < tile->end ? 2 * scale_bytes : 0;
      widen_scales(shape, tile->matrix, first, batch.outputs, scales, factors);
      WITH_FORM(multiply_batch, shape, rows, &batch);
      for (int row = 0; row < rows; row++)
        add_lanes(tile->out + (first_row + row) * tile->stride + first, batch.sums[row], factors);
    }
  }
}
