// Multiplies some outputs of a 4-bit matrix by rows of inputs. No result depends on the other rows or outputs.
#pragma once
#include "vectors.h"
#include "workers.h"

// So many inputs are laid out together. A row has room for a whole number of chunks of floats.
#define CHUNK (LANES == 8 ? 256 : 128)
#define BATCH 16  // outputs that are finished together; a row has room for a whole number of batches

typedef struct { const uint8_t *codes, *scales, *row_scales; } Matrix;

typedef struct { int32_t coding, group, scale_type, row_scale_type; } Format;

// What the matrices of one kind share. `narrow` inputs came in 16 bits, and are multiplied as integers.
typedef struct { Format format; int inputs, outputs, narrow; } Shape;

// Outputs from `first`, a multiple of BATCH, to `end`, for `count` rows.
typedef struct {
  Matrix matrix;
  int first, end, count;
  const float *const *x;  // each row, as `lay_out` has left it
  float *out;             // [count, stride], from output 0
  size_t stride;
} Tile;

INLINE int blocks_of(int size, int block) { return (size + block - 1) / block; }

INLINE int smaller(int a, int b) { return a < b ? a : b; }

INLINE const uint8_t *codes_at(Matrix matrix, const Shape *shape, int output) {
  return matrix.codes + (size_t)output / 2 * shape->inputs;
}

// Converts `count` numbers to floats. It writes whole vectors, the last one filled up with zeros.
PRIVATE void widen(float *to, const uint8_t *from, int count, enum Type type);

// Writes the chunk that starts at input `first` into `row`, in the order of the products. It overwrites `values`.
PRIVATE void lay_out(const Shape *shape, float *row, int first, float values[CHUNK]);

PRIVATE void multiply(const Shape *shape, const Tile *tile);
