// What the code from `front_end.py` calls.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// On-chip buffers start as NaN, so that a read of something unwritten shows. They last until the program ends.
static char buffers[1 << 30];
static size_t used;

void restart(void) { used = 0; }

void *_mlir_memref_to_llvm_alloc(size_t size) {
    char *start = buffers + used;
    used += (size + 63) / 64 * 64;
    if (used > sizeof buffers) abort();
    return memset(start, 0xFF, size);
}

void _mlir_memref_to_llvm_free(void *start) {}

typedef struct { char *allocated, *aligned; int64_t offset, shape_and_strides[]; } Memref;
typedef struct { int64_t rank; Memref *memref; } Unranked;

static void copy(char *to, const char *from, int64_t size, int rank, int64_t *shape, int64_t *to_by, int64_t *from_by) {
    if (!rank) memcpy(to, from, size);
    else for (int64_t i = 0; i < *shape; i++)
        copy(to + i * *to_by * size, from + i * *from_by * size, size, rank - 1, shape + 1, to_by + 1, from_by + 1);
}

void memrefCopy(int64_t size, Unranked *source, Unranked *target) {
    Memref *from = source->memref, *to = target->memref;
    int rank = source->rank;
    copy(to->aligned + to->offset * size, from->aligned + from->offset * size, size, rank, from->shape_and_strides,
         to->shape_and_strides + rank, from->shape_and_strides + rank);
}

// To bfloat16, with ties to even. It is returned in a float's register.
float __truncsfbf2(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    memcpy(&x, &bits, 4);
    return x;
}
