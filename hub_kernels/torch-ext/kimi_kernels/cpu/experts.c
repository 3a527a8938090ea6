// Routed experts with 4-bit weights, read where they lie. Activations and sums are float32.
// With AVX-512 and 16-bit inputs, activations keep 15 bits of the largest of their eight neighbours: see `to_integers`.
//
// A pair is one of a token's choices. The phases are: inputs into plane order; the gate and up products; the
// activation; the down product; each token's weighted sum.
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "vectors.h"
#include "workers.h"

#define UNIT 32              // inputs to a scale, once a row's scales are widened
#define PADDING (8 * LANES)  // rows of inputs are filled up to a multiple of this, with zeros
#define PAIRS_AT_ONCE 4      // share the work of decoding
#define READ_AHEAD 4096      // bytes
#define KEPT_SCRATCH (64 << 20)
#define SHARED_WORK (1 << 21)  // products of one matrix; fewer are done sooner than the workers are woken

enum Type { NONE, EXPONENT, BFLOAT16, FLOAT16, FLOAT32 };

typedef struct { const uint8_t *codes, *scales, *row_scales; } Matrix;

typedef struct { int32_t coding, group, scale_type, row_scale_type; } Format;

// As in experts.py.
typedef struct {
  const Matrix (*matrices)[3];  // gate, up and down, by expert; one with no codes adds nothing
  Format formats[2];            // of gate and up, and of down
  int32_t count, width, inner;
  float beta, linear_beta;  // 0 for no cap
  int32_t tokens, top_k, input_type;
  const uint8_t *x;        // [tokens, width]
  const int32_t *experts;  // [tokens, top_k]; a choice outside 0 to count - 1 adds nothing
  const float *weights;    // [tokens, top_k]
  const float *updates;    // [tokens * top_k, 2 * inner] or NULL: added to the gate and up products
  float *hidden;           // [tokens * top_k, inner] or NULL: receives the activations
  float *out;              // [tokens, width]
  int32_t awake;           // microseconds for which the workers then wait for more
} Call;

static atomic_int starved;  // a callback found no memory
static Call call;
static struct {
  int32_t *used, *starts;  // the experts that have pairs, and where each one's start in `pairs`
  int32_t *pairs, *places;  // sorted by expert, and the inverse
  float *inputs, *hidden;   // [tokens, padded width] and [pairs, padded inner], in plane order
  float *products;          // [pairs, stride]: gate and up, and later down
  int stride, rows;         // `rows` of a matrix make a task
  void *memory;
  size_t bytes;
} scratch;

INLINE int blocks_of(int size, int block) { return (size + block - 1) / block; }

INLINE int padded(int size) { return blocks_of(size, PADDING) * PADDING; }

INLINE Floats where(Integers condition, Floats yes, Floats no) {
  return (Floats)((condition & (Integers)yes) | (~condition & (Integers)no));
}

INLINE int size_of(enum Type type) { return type == EXPONENT ? 1 : type == FLOAT32 ? 4 : 2; }

INLINE Floats load_floats(const uint8_t *from, enum Type type) {
  if (type == FLOAT32) return *(const Floats *)from;
  if (type == EXPONENT) {  // zero stands for 2^-127, a subnormal
    Words exponents = load_bytes(from);
    return (Floats)(exponents << 23 | ((Words)(exponents == 0) & 1 << 22));
  }
  Words halves = load_halves(from), size = halves & 0x7fff;
  if (type == BFLOAT16) return (Floats)(halves << 16);
  Words normal = (size << 13) + (112 << 23) + ((Words)(size >= 0x7c00) & 112 << 23);
  Floats magnitude = where(size < 0x400, __builtin_convertvector((Integers)size, Floats) * 0x1p-24f, (Floats)normal);
  return (Floats)((Words)magnitude | (halves & 0x8000) << 16);
}

// Writes whole vectors, the last one filled up with what zero bytes stand for.
INLINE void widen(float *to, const uint8_t *from, int count, enum Type type) {
  for (; count >= LANES; count -= LANES, to += LANES, from += LANES * size_of(type)) *(Floats *)to = load_floats(from, type);
  if (!count) return;
  uint8_t last[sizeof(Floats)] = {0};
  for (int byte = 0; byte < count * size_of(type); byte++) last[byte] = from[byte];
  *(Floats *)to = load_floats(last, type);
}

// One output's scale for each UNIT of its inputs. `to` has room for a vector more.
INLINE void widen_scales(float *to, Matrix matrix, Format format, int output, int units, int groups) {
  int bytes = groups * size_of(format.scale_type);
  const uint8_t *scales = matrix.scales + (size_t)output * bytes;
  for (int line = 0; line < bytes; line += 64) __builtin_prefetch(scales + 8 * bytes + line, 0, 2);
  if (format.scale_type == EXPONENT) widen(to, scales, groups, EXPONENT);  // compiled without the other types' branches
  else widen(to, scales, groups, format.scale_type);
  if (format.row_scale_type) {
    float factor[LANES];
    widen(factor, matrix.row_scales + output * size_of(format.row_scale_type), 1, format.row_scale_type);
    for (int group = 0; group < groups; group += LANES) *(Floats *)(to + group) *= factor[0];
  }
  if (groups == 1) {
    Floats scale = to[0] - (Floats){0};
    for (int unit = 0; unit < units; unit += LANES) *(Floats *)(to + unit) = scale;
  } else if (groups < units) {
    for (int group = groups - 1, run = format.group / UNIT, unit = units - 1; group >= 0; group--)
      for (float scale = to[group]; unit >= group * run; unit--) to[unit] = scale;
  }
}

// A word holds eight inputs of one output, or in INT4_ROWS four inputs of two.
INLINE int inputs_in_word(enum Coding coding) { return coding == INT4_ROWS ? 4 : 8; }

#ifdef HAS_INTEGERS
INLINE int in_integers(void) { return call.input_type != FLOAT32; }
#else
INLINE int in_integers(void) { return 0; }
#endif

// `from` is padded.
static void to_planes(float *restrict to, const float *restrict from, int size, enum Coding coding) {
  for (int planes = inputs_in_word(coding), first = 0; first < padded(size); first += planes * LANES)
    for (int j = 0; j < planes; j++)
      for (int lane = 0; lane < LANES; lane++) to[first + j * LANES + lane] = from[first + lane * planes + j];
#ifdef HAS_INTEGERS
  for (int planes = inputs_in_word(coding), first = 0; in_integers() && first < padded(size); first += planes * LANES)
    to_integers((Floats *)(to + first), planes);
#endif
}

// What the inner loop is compiled for: the coding, whether `x` holds integers, and its number of rows.
typedef struct { enum Coding coding; int integers, count; } Form;

// One vector of words of two outputs, times each row of `x`, before the weights' scales.
INLINE void float_parts(Form form, Table table, const Words words[2], const float *const x[], unsigned first,
                        Floats parts[][2]) {
#pragma GCC unroll 8
  for (int j = 0; j < inputs_in_word(form.coding); j++)
#pragma GCC unroll 2
    for (int output = 0; output < 2; output++) {
      Floats values = plane(form.coding, table, words[output], form.coding == INT4_ROWS ? 2 * j + output : j);
#pragma GCC unroll 4
      for (int row = 0; row < form.count; row++) parts[row][output] += values * *(const Floats *)(x[row] + first + j * LANES);
    }
}

#ifdef HAS_INTEGERS
INLINE void integer_parts(Form form, Table table, const Words words[2], const float *const x[], unsigned first,
                          Floats parts[][2]) {
  const int pairs = inputs_in_word(form.coding) / 2;
  Integers sums[PAIRS_AT_ONCE][2] = {0};
#pragma GCC unroll 4
  for (int j = 0; j < pairs; j++)
#pragma GCC unroll 2
    for (int output = 0; output < 2; output++) {
      Words values = two_planes(table, words[output], form.coding == INT4_ROWS ? 2 * j + output : j);
#pragma GCC unroll 4
      for (int row = 0; row < form.count; row++)
        sums[row][output] = add_products(sums[row][output], values, *(const Words *)(x[row] + first + j * LANES), !j);
    }
#pragma GCC unroll 4
  for (int row = 0; row < form.count; row++)
#pragma GCC unroll 2
    for (int output = 0; output < 2; output++)
      parts[row][output] = __builtin_convertvector(sums[row][output], Floats) * *(const Floats *)(x[row] + first + pairs * LANES);
}
#else
#define integer_parts float_parts
#define integer_table_for table_for
#endif

// Adds one vector of words of two outputs to their sums with each row of `x`.
INLINE void accumulate(Form form, Table table, const Words words[2], const float *const scales[2],
                       const float *const x[], unsigned first, Floats sums[][2]) {
  const int planes = inputs_in_word(form.coding);
  Floats parts[PAIRS_AT_ONCE][2] = {0};
  if (form.integers) integer_parts(form, table, words, x, first, parts);
  else float_parts(form, table, words, x, first, parts);
#pragma GCC unroll 2
  for (int output = 0; output < 2; output++) {
    Floats scale = spread(scales[output] + first / UNIT, UNIT / planes);
#pragma GCC unroll 4
    for (int row = 0; row < form.count; row++) sums[row][output] += parts[row][output] * scale;
  }
}

// Two outputs, whose codes are the `inputs` bytes at `codes`.
INLINE void multiply_two(Form form, const uint8_t *codes, const float *const scales[2], int inputs,
                         const float *const x[], float *out) {
  const int step = inputs_in_word(form.coding) * LANES, shift = form.coding != INT4_ROWS;
  const uint8_t *second = form.coding == INT4_ROWS ? codes : codes + inputs / 2;
  const Table table = form.integers ? integer_table_for(form.coding) : table_for(form.coding);
  Floats sums[PAIRS_AT_ONCE][2] = {0};
  int first = 0;
  for (; first + step <= inputs; first += step) {
    for (int line = 0; line < step; line += 64) __builtin_prefetch(codes + READ_AHEAD + first + line, 0, 2);
    Words words[2] = {*(const Words *)(codes + (first >> shift)), *(const Words *)(second + (first >> shift))};
    accumulate(form, table, words, scales, x, first, sums);
  }
  if (first < inputs) {  // nothing may be read beyond a matrix, which can end a mapping
    Words words[2] = {0};
    memcpy(&words[0], codes + (first >> shift), (inputs - first) >> shift);
    memcpy(&words[1], second + (first >> shift), (inputs - first) >> shift);
    accumulate(form, table, words, scales, x, first, sums);
  }
#pragma GCC unroll 4
  for (int row = 0; row < form.count; row++)
    for (int output = 0; output < 2; output++) out[row * scratch.stride + output] = sum_of_lanes(sums[row][output]);
}

typedef struct { Matrix matrix; int down, group, first, end, inputs, column; } Tile;

// Some outputs of one matrix of one expert.
INLINE Tile tile_of(int task, int down) {
  int outputs = down ? call.width : call.inner, blocks = blocks_of(outputs, scratch.rows);
  int part = down ? 2 : task / blocks % 2, group = task / blocks / (down ? 1 : 2), first = task % blocks * scratch.rows;
  int end = first + scratch.rows < outputs ? first + scratch.rows : outputs;
  return (Tile){call.matrices[scratch.used[group]][part], down, group, first, end, down ? call.inner : call.width,
                part == 1 ? call.inner : 0};
}

INLINE const uint8_t *codes_at(Tile tile, int output) { return tile.matrix.codes + (size_t)output / 2 * tile.inputs; }

INLINE void multiply_tile(enum Coding coding, int integers, Tile tile) {
  const Format format = call.formats[tile.down];
  const int units = blocks_of(tile.inputs, UNIT), groups = blocks_of(tile.inputs, format.group);
  float widened[2][units + 2 * LANES];
  memset(widened, 0, sizeof widened);
  const float *scales[2] = {widened[0], widened[1]}, *x[PAIRS_AT_ONCE];
  for (int line = 0; line < READ_AHEAD; line += 64) __builtin_prefetch(codes_at(tile, tile.first) + line, 0, 2);

  for (int place = scratch.starts[tile.group], end = scratch.starts[tile.group + 1], count; place < end; place += count) {
    count = end - place < PAIRS_AT_ONCE ? end - place : PAIRS_AT_ONCE;
    for (int row = 0; row < count; row++)
      x[row] = tile.down ? scratch.hidden + (size_t)(place + row) * padded(call.inner)
                         : scratch.inputs + (size_t)(scratch.pairs[place + row] / call.top_k) * padded(call.width);
    for (int output = tile.first; output < tile.end; output += 2) {
      for (int i = 0; i < 2; i++) widen_scales(widened[i], tile.matrix, format, output + i, units, groups);
      const uint8_t *codes = codes_at(tile, output);
      float *out = scratch.products + (size_t)place * scratch.stride + tile.column + output;
      if (count == 1) multiply_two((Form){coding, integers, 1}, codes, scales, tile.inputs, x, out);
      else if (count == 2) multiply_two((Form){coding, integers, 2}, codes, scales, tile.inputs, x, out);
      else if (count == 3) multiply_two((Form){coding, integers, 3}, codes, scales, tile.inputs, x, out);
      else multiply_two((Form){coding, integers, 4}, codes, scales, tile.inputs, x, out);
    }
  }
}

INLINE void multiply_as(int integers, Tile tile) {
  enum Coding coding = call.formats[tile.down].coding;
  if (coding == E2M1) multiply_tile(E2M1, integers, tile);
  else if (coding == INT4) multiply_tile(INT4, integers, tile);
  else multiply_tile(INT4_ROWS, integers, tile);
}

static void multiply(Tile tile) {
  if (in_integers()) multiply_as(1, tile);
  else multiply_as(0, tile);
}

static void multiply_gate_up(int task) { multiply(tile_of(task, 0)); }

static void multiply_down(int task) { multiply(tile_of(task, 1)); }

static const void *address_of_gate_up(int task) { return codes_at(tile_of(task, 0), tile_of(task, 0).first); }

static const void *address_of_down(int task) { return codes_at(tile_of(task, 1), tile_of(task, 1).first); }

// e^x - 1, with x kept to where the result is finite. Subtracting afterwards would lose tanh's small values.
INLINE Floats exp_minus_one(Floats x) {
  const Floats limit = (Floats){0} + 87;
  x = where(x > limit, limit, where(x < -limit, -limit, x));
  Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // the sum's lowest bits are the integer n
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, power = (Floats)(((Words)shifted + 127) << 23);
  Floats series = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))));
  return power * (r + r * r * series) + (power - 1);
}

INLINE Floats soft_cap(Floats x, float cap) {
  if (!cap) return x;
  Floats grown = exp_minus_one(x * (2 / cap));
  return cap * (grown / (grown + 2));
}

static void activate(int place) {
  int inner = call.inner, size = padded(inner);
  float gate[size], up[size];
  const float *products = scratch.products + (size_t)place * scratch.stride;
  const float *updates = call.updates ? call.updates + (size_t)scratch.pairs[place] * 2 * inner : NULL;
  for (int i = 0; i < inner; i++) {
    gate[i] = products[i] + (updates ? updates[i] : 0);
    up[i] = products[inner + i] + (updates ? updates[inner + i] : 0);
  }
  for (int i = inner; i < size; i++) gate[i] = up[i] = 0;
  for (int i = 0; i < size; i += LANES) {
    Floats g = *(Floats *)(gate + i), sigmoid = where(g < -87, (Floats){0}, 1 / (exp_minus_one(-g) + 2));
    *(Floats *)(gate + i) = soft_cap(g, call.beta) * sigmoid * soft_cap(*(Floats *)(up + i), call.linear_beta);
  }
  if (call.hidden) memcpy(call.hidden + (size_t)scratch.pairs[place] * inner, gate, inner * sizeof(float));
  to_planes(scratch.hidden + (size_t)place * size, gate, inner, call.formats[1].coding);
}

static void read_token(int token) {
  int size = padded(call.width);
  float values[size];
  widen(values, call.x + (size_t)token * call.width * size_of(call.input_type), call.width, call.input_type);
  for (int i = call.width; i < size; i++) values[i] = 0;
  to_planes(scratch.inputs + (size_t)token * size, values, call.width, call.formats[0].coding);
}

static void sum_token(int token) {
  float *restrict out = call.out + (size_t)token * call.width;
  memset(out, 0, call.width * sizeof(float));
  for (int pair = token * call.top_k; pair < (token + 1) * call.top_k; pair++) {
    if (scratch.places[pair] < 0) continue;
    const float *products = scratch.products + (size_t)scratch.places[pair] * scratch.stride, weight = call.weights[pair];
    for (int i = 0; i < call.width; i++) out[i] += weight * products[i];
  }
}

static int is_expert(int choice) { return choice >= 0 && choice < call.count && call.matrices[choice][0].codes; }

static int reserve_scratch(int served) {
  scratch.stride = padded(2 * call.inner > call.width ? 2 * call.inner : call.width);
  size_t inputs = (size_t)call.tokens * padded(call.width), hidden = (size_t)served * padded(call.inner);
  size_t products = (size_t)served * scratch.stride, indices = 2 * call.count + 1 + served + call.tokens * call.top_k;
  size_t bytes = 4 * (inputs + hidden + products + indices);
  if (bytes > scratch.bytes || (scratch.bytes > KEPT_SCRATCH && bytes < scratch.bytes / 4)) {
    free(scratch.memory);
    scratch.memory = NULL, scratch.bytes = 0;
    if (posix_memalign(&scratch.memory, 64, bytes)) return -1;
    scratch.bytes = bytes;
  }
  scratch.inputs = scratch.memory;
  scratch.hidden = scratch.inputs + inputs;
  scratch.products = scratch.hidden + hidden;
  scratch.used = (int32_t *)(scratch.products + products);
  scratch.starts = scratch.used + call.count;
  scratch.pairs = scratch.starts + call.count + 1;
  scratch.places = scratch.pairs + served;
  return 0;
}

static void run_here(const Phase *phases, int count) {
  for (const Phase *phase = phases; phase < phases + count; phase++)
    for (int task = 0; task < phase->tasks; task++) phase->run(task);
}

static void submit_call(void) {
  int pairs = call.tokens * call.top_k, served = 0, used = 0, next[call.count];
  memset(next, 0, sizeof next);
  for (int pair = 0; pair < pairs; pair++)
    if (is_expert(call.experts[pair])) next[call.experts[pair]]++, served++;

  scratch.starts[0] = 0;
  for (int expert = 0; expert < call.count; expert++)
    if (next[expert]) {
      scratch.starts[used + 1] = scratch.starts[used] + next[expert];
      next[expert] = scratch.starts[used];
      scratch.used[used++] = expert;
    }
  for (int pair = 0; pair < pairs; pair++) {
    scratch.places[pair] = is_expert(call.experts[pair]) ? next[call.experts[pair]]++ : -1;
    if (scratch.places[pair] >= 0) scratch.pairs[scratch.places[pair]] = pair;
  }

  // Long tasks stream best, but each thread needs several, or the last one keeps the others waiting.
  for (scratch.rows = 128; scratch.rows > 8 && used * call.width < 12 * scratch.rows * thread_count();) scratch.rows /= 2;
  Phase phases[] = {
      {call.tokens, read_token, NULL},
      {used * 2 * blocks_of(call.inner, scratch.rows), multiply_gate_up, address_of_gate_up},
      {served, activate, NULL},
      {used * blocks_of(call.width, scratch.rows), multiply_down, address_of_down},
      {call.tokens, sum_token, NULL},
  };
  int shared = (int64_t)served * call.width * call.inner >= SHARED_WORK;
  if (!shared || submit(MULTIPLYING, phases, MAX_PHASES)) run_here(phases, MAX_PHASES);
}

static int start_call(const Call *given) {
  join(MULTIPLYING);
  call = *given;
  stay_awake(call.awake);
  int served = 0;
  for (int pair = 0; pair < call.tokens * call.top_k; pair++) served += is_expert(call.experts[pair]);
  if (reserve_scratch(served)) return -1;
  submit_call();
  return 0;
}

// Returns at once. What `given` points to must last until `finish_experts`, or the next start.
int start_experts(const Call *given) {
  lock(MULTIPLYING);
  int failed = start_call(given);
  unlock(MULTIPLYING);
  return failed;
}

void finish_experts(void) {
  lock(MULTIPLYING);
  join(MULTIPLYING);
  unlock(MULTIPLYING);
}

// For a device's stream to call. It has nobody to report to, so a failure shows in `out` and in `take_starved`.
void run_experts(void *argument) {
  const Call *given = argument;
  lock(MULTIPLYING);
  int failed = start_call(given);
  join(MULTIPLYING);
  unlock(MULTIPLYING);
  if (!failed) return;
  for (size_t i = 0; i < (size_t)given->tokens * given->width; i++) given->out[i] = NAN;
  atomic_store(&starved, 1);
}

int take_starved(void) { return atomic_exchange(&starved, 0); }

const char *instruction_set(void) { return INSTRUCTION_SET; }
