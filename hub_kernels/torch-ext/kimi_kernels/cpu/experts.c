// Routed experts with 4-bit weights, read where they lie. Activations and sums are float32, but 16-bit inputs and their
// activations are multiplied as integers: see integers.h.
//
// A pair is one of a token's choices. The phases are: laying out the inputs; the gate and up products; the activation;
// the down product; each token's weighted sum.
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "products.h"

#define KEPT_SCRATCH (64 << 20)
#define SHARED_WORK (1 << 17)  // products of one matrix; fewer are done sooner than they are handed out
// Long tasks stream best, but each thread needs several, or the last one keeps the others waiting.
#define TASKS_PER_THREAD 4
#define SMALLEST_TASK (8 << 10)  // bytes of codes
#define LARGEST_TASK (256 << 10)
#define FEWEST_COLUMNS 512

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

// How a phase cuts each of its matrices or rows into tasks.
typedef struct { int size, each, tasks; } Cut;

static atomic_int starved;  // a callback found no memory
static Call call;
static struct {
  Shape shapes[2];            // of gate and up, and of down
  Cut outputs[2];             // of those matrices
  Cut token, activation;      // the columns of a token's inputs or sum, and of a pair's activations
  int32_t *used, *starts;     // the experts that have pairs, and where each one's start in `pairs`
  int32_t *pairs, *places;    // sorted by expert, and the inverse
  float *inputs, *hidden;     // [tokens, padded width] and [pairs, padded inner], laid out
  const float **rows[2];      // each pair's row in those two
  float *products;            // [pairs, stride]: gate and up, each padded, and later down
  size_t stride, bytes;
  void *memory;
} plan;

INLINE size_t padded(int size) { return blocks_of(size, CHUNK) * CHUNK; }

INLINE int first_of(Cut cut, int task) { return task % cut.tasks * cut.each; }

INLINE int end_of(Cut cut, int task) { return smaller(first_of(cut, task) + cut.each, cut.size); }

static Tile tile_of(int task, int down) {
  const Cut cut = plan.outputs[down];
  const int matrix = task / cut.tasks, group = down ? matrix : matrix / 2, part = down ? 2 : matrix % 2;
  const int place = plan.starts[group];
  float *out = plan.products + place * plan.stride + (part == 1 ? padded(call.inner) : 0);
  return (Tile){call.matrices[plan.used[group]][part], first_of(cut, task), end_of(cut, task),
                plan.starts[group + 1] - place, plan.rows[down] + place, out, plan.stride};
}

static void multiply_tile(int task, int down) {
  Tile tile = tile_of(task, down);
  multiply(&plan.shapes[down], &tile);
}

static const void *address_of_tile(int task, int down) {
  Tile tile = tile_of(task, down);
  return codes_at(tile.matrix, &plan.shapes[down], tile.first);
}

static void multiply_gate_up(int task) { multiply_tile(task, 0); }

static void multiply_down(int task) { multiply_tile(task, 1); }

static const void *address_of_gate_up(int task) { return address_of_tile(task, 0); }

static const void *address_of_down(int task) { return address_of_tile(task, 1); }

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

static void activate(int task) {
  const size_t place = task / plan.activation.tasks, pair = plan.pairs[place], inner = call.inner;
  for (int first = first_of(plan.activation, task); first < end_of(plan.activation, task); first += CHUNK) {
    const int count = smaller(inner - first, CHUNK);
    const float *products = plan.products + place * plan.stride + first;
    const float *updates = call.updates ? call.updates + pair * 2 * inner + first : NULL;
    float gate[CHUNK] = {0}, up[CHUNK] = {0};
    for (int i = 0; i < count; i++) {
      gate[i] = products[i] + (updates ? updates[i] : 0);
      up[i] = products[padded(inner) + i] + (updates ? updates[inner + i] : 0);
    }
    for (int i = 0; i < count; i += LANES) {
      Floats g = *(Floats *)(gate + i), sigmoid = where(g < -87, (Floats){0}, 1 / (exp_minus_one(-g) + 2));
      *(Floats *)(gate + i) = soft_cap(g, call.beta) * sigmoid * soft_cap(*(Floats *)(up + i), call.linear_beta);
    }
    if (call.hidden) memcpy(call.hidden + pair * inner + first, gate, count * sizeof(float));
    lay_out(&plan.shapes[1], plan.hidden + place * padded(inner), first, gate);
  }
}

static void read_token(int task) {
  const size_t token = task / plan.token.tasks;
  int needed = 0;
  for (int choice = 0; choice < call.top_k; choice++) needed |= plan.places[token * call.top_k + choice] >= 0;
  for (int first = first_of(plan.token, task); needed && first < end_of(plan.token, task); first += CHUNK) {
    float values[CHUNK];
    const uint8_t *from = call.x + (token * call.width + first) * size_of(call.input_type);
    widen(values, from, smaller(call.width - first, CHUNK), call.input_type);
    lay_out(&plan.shapes[0], plan.inputs + token * padded(call.width), first, values);
  }
}

static void sum_token(int task) {
  const size_t token = task / plan.token.tasks, first = first_of(plan.token, task);
  const size_t count = end_of(plan.token, task) - first;
  float *restrict out = call.out + token * call.width + first;
  memset(out, 0, count * sizeof(float));
  for (size_t pair = token * call.top_k; pair < (token + 1) * call.top_k; pair++) {
    if (plan.places[pair] < 0) continue;
    const float *products = plan.products + plan.places[pair] * plan.stride + first, weight = call.weights[pair];
    for (size_t i = 0; i < count; i++) out[i] += weight * products[i];
  }
}

static int is_expert(const Call *given, int pair) {
  const int choice = given->experts[pair];
  return choice >= 0 && choice < given->count && given->matrices[choice][0].codes;
}

static int reserve_scratch(size_t served) {
  plan.stride = padded(call.width) > 2 * padded(call.inner) ? padded(call.width) : 2 * padded(call.inner);
  size_t inputs = call.tokens * padded(call.width), hidden = served * padded(call.inner);
  size_t products = served * plan.stride, indices = 2 * call.count + 1 + served + call.tokens * call.top_k;
  size_t bytes = 4 * (inputs + hidden + products + indices) + 2 * served * sizeof(float *);
  if (bytes > plan.bytes || (plan.bytes > KEPT_SCRATCH && bytes < plan.bytes / 4)) {
    free(plan.memory);
    plan.memory = NULL, plan.bytes = 0;
    if (posix_memalign(&plan.memory, 128, bytes)) return -1;
    plan.bytes = bytes;
  }
  plan.inputs = plan.memory;
  plan.hidden = plan.inputs + inputs;
  plan.products = plan.hidden + hidden;
  plan.rows[0] = (const float **)(plan.products + products);
  plan.rows[1] = plan.rows[0] + served;
  plan.used = (int32_t *)(plan.rows[1] + served);
  plan.starts = plan.used + call.count;
  plan.pairs = plan.starts + call.count + 1;
  plan.places = plan.pairs + served;
  return 0;
}

// Returns how many experts have pairs.
static int sort_pairs(void) {
  int pairs = call.tokens * call.top_k, used = 0, next[call.count];
  memset(next, 0, sizeof next);
  for (int pair = 0; pair < pairs; pair++)
    if (is_expert(&call, pair)) next[call.experts[pair]]++;

  plan.starts[0] = 0;
  for (int expert = 0; expert < call.count; expert++)
    if (next[expert]) {
      plan.starts[used + 1] = plan.starts[used] + next[expert];
      next[expert] = plan.starts[used];
      plan.used[used++] = expert;
    }
  for (int pair = 0; pair < pairs; pair++) {
    int place = plan.places[pair] = is_expert(&call, pair) ? next[call.experts[pair]]++ : -1;
    if (place < 0) continue;
    plan.pairs[place] = pair;
    plan.rows[0][place] = plan.inputs + pair / call.top_k * padded(call.width);
    plan.rows[1][place] = plan.hidden + place * padded(call.inner);
  }
  return used;
}

// Cuts `size` into equal tasks of about `wanted`, in multiples of `unit`.
static Cut cut(int size, int64_t wanted, int unit) {
  int tasks = wanted < size ? blocks_of(size, wanted + 1) : 1, each = blocks_of(blocks_of(size, tasks), unit) * unit;
  return (Cut){size, each, blocks_of(size, each)};
}

static Cut cut_outputs(const Shape *shape, int matrices) {
  int64_t bytes = (int64_t)matrices * shape->outputs * shape->inputs / 2 / (TASKS_PER_THREAD * thread_count());
  bytes = bytes < SMALLEST_TASK ? SMALLEST_TASK : bytes > LARGEST_TASK ? LARGEST_TASK : bytes;
  return cut(shape->outputs, 2 * bytes / shape->inputs, BATCH);
}

static Cut cut_columns(int size, int rows) {
  int64_t columns = (int64_t)size * rows / thread_count();
  return cut(size, columns < FEWEST_COLUMNS ? FEWEST_COLUMNS : columns, CHUNK);
}

// Returns 0, or -1 for want of memory.
static int submit_call(const Call *given, int served) {
  join(MULTIPLYING);
  call = *given;
  if (reserve_scratch(served)) return -1;
  const int used = sort_pairs(), narrow = call.input_type != FLOAT32;
  plan.shapes[0] = (Shape){call.formats[0], call.width, call.inner, narrow};
  plan.shapes[1] = (Shape){call.formats[1], call.inner, call.width, narrow};
  plan.outputs[0] = cut_outputs(&plan.shapes[0], 2 * used), plan.outputs[1] = cut_outputs(&plan.shapes[1], used);
  plan.token = cut_columns(call.width, call.tokens), plan.activation = cut_columns(call.inner, served);
  const Phase phases[MAX_PHASES] = {
      {call.tokens * plan.token.tasks, read_token, NULL},
      {2 * used * plan.outputs[0].tasks, multiply_gate_up, address_of_gate_up},
      {served * plan.activation.tasks, activate, NULL},
      {used * plan.outputs[1].tasks, multiply_down, address_of_down},
      {call.tokens * plan.token.tasks, sum_token, NULL},
  };
  if ((int64_t)served * call.width * call.inner < SHARED_WORK) run_here(phases, MAX_PHASES);
  else submit(MULTIPLYING, phases, MAX_PHASES);
  return 0;
}

static void fill_out(const Call *given, float value) {
  for (size_t i = 0; i < (size_t)given->tokens * given->width; i++) given->out[i] = value;
}

// A call with no expert here waits for nobody, and wakes nobody.
static int take_call(const Call *given, int finish) {
  int served = 0;
  for (int pair = 0; pair < given->tokens * given->top_k; pair++) served += is_expert(given, pair);
  if (!served) {
    stay_awake(given->awake);
    fill_out(given, 0);
    return 0;
  }
  lock(MULTIPLYING);
  stay_awake(given->awake);
  int failed = submit_call(given, served);
  if (finish) join(MULTIPLYING);
  unlock(MULTIPLYING);
  return failed;
}

// Returns at once. What `given` points to must last until `finish_experts`.
int start_experts(const Call *given) { return take_call(given, 0); }

void finish_experts(void) {
  lock(MULTIPLYING);
  join(MULTIPLYING);
  unlock(MULTIPLYING);
}

// For a device's stream to call. It has nobody to report to, so a failure shows in `out` and in `take_starved`.
void run_experts(void *given) {
  if (!take_call(given, 1)) return;
  fill_out(given, NAN);
  atomic_store(&starved, 1);
}

int take_starved(void) { return atomic_exchange(&starved, 0); }

const char *instruction_set(void) { return INSTRUCTION_SET; }
