// What stands in for the device's instructions in `counters.py`. The fields of `counts` are those of its `FIELDS`.
#include <stdint.h>
typedef uint64_t u64;

struct { u64 instructions, repeats, narrow, cycles, barriers, bytes, scalars, waits, multiply_adds, traps; } counts;
static u64 control, mask[2], block, half, on_chip[1 << 17];

void start(u64 its_block, u64 its_half) {
    __builtin_memset(&counts, 0, sizeof counts);
    control = 0, mask[0] = mask[1] = ~0ul, block = its_block, half = its_half;
}

static u64 field(u64 word, int first, int bits) { return word >> first & ((1ul << bits) - 1); }

static void unmasked(u64 repeats, u64 cycles_each) {
    counts.instructions++, counts.repeats += repeats, counts.cycles += repeats * cycles_each;
}

// A repeat covers 256 bytes. Bit 56 of the control register makes the mask a number of elements.
static void masked(u64 repeats, u64 width, u64 cycles_each) {
    u64 lanes = 256 / width, used = 0;
    if (field(control, 56, 1)) used = mask[0], repeats = (used + lanes - 1) / lanes;
    else for (u64 lane = 0; lane < lanes; lane++) used += field(mask[lane / 64 % 2], lane % 64, 1);
    if (8 * used <= lanes) counts.narrow += repeats;
    unmasked(repeats, cycles_each);
}

void *scalar_access(u64 address) {
    counts.scalars++;
    return (char *)on_chip + address % (sizeof on_chip / 2);
}

float __truncsfbf2(float x) { return x; }
