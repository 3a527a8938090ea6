// Copies host memory on all threads, and decides on which NUMA nodes new memory lies.
#include <stdlib.h>
#include <unistd.h>

#include "vectors.h"
#include "workers.h"

#define PIECE (1 << 18)  // bytes to a task of a copy

typedef struct { char *to; const char *from; int64_t bytes; } Span;

static Span *pieces, fresh;

static const void *address_of_piece(int task) { return pieces[task].to ? pieces[task].to : pieces[task].from; }

static void copy_piece(int task) {
  Span piece = pieces[task];
  if (piece.to) {
    memcpy(piece.to, piece.from, piece.bytes);
    return;
  }
  Words sum = {0};
  for (const char *at = piece.from; at + 64 <= piece.from + piece.bytes; at += 64) {
    __builtin_prefetch(at + 4096, 0, 2);
    sum += *(const Words *)at;
  }
  volatile Words kept __attribute__((unused)) = sum;
}

// Copies on all threads. A span with no target is only read, which measures the host's bandwidth.
int copy_spans(const Span *spans, int count) {
  int64_t room = 0;
  for (int index = 0; index < count; index++) room += spans[index].bytes / PIECE + 2;
  Span *cut = malloc((room + 1) * sizeof(Span));
  if (!cut) return -1;
  Phase phase = {0, copy_piece, address_of_piece};
  for (const Span *span = spans; span < spans + count; span++)
    for (int64_t at = 0, bytes; at < span->bytes; at += bytes) {
      bytes = PIECE - ((uintptr_t)(span->to ? span->to : span->from) + at) % PIECE;  // none crosses a stripe
      bytes = bytes < span->bytes - at ? bytes : span->bytes - at;
      cut[phase.tasks++] = (Span){span->to ? span->to + at : NULL, span->from + at, bytes};
    }
  lock(COPYING);
  pieces = cut;
  submit(COPYING, &phase, 1);
  join(COPYING);
  unlock(COPYING);
  free(cut);
  return 0;
}

static const void *address_of_stripe(int task) { return (void *)(((uintptr_t)fresh.to / STRIPE + task) * STRIPE); }

static void touch_stripe(int task) {
  char *start = (char *)address_of_stripe(task);
  for (char *page = start; page < start + STRIPE; page += getpagesize())
    if (page >= fresh.to && page < fresh.to + fresh.bytes) *(volatile char *)page = 0;
}

// Each page of a new mapping is touched by a thread of the node that is to hold it.
void place_pages(char *start, int64_t bytes) {
  lock(PLACING);
  fresh = (Span){start, NULL, bytes};
  const int stripes = ((uintptr_t)start % STRIPE + bytes + STRIPE - 1) / STRIPE;
  submit(PLACING, &(Phase){stripes, touch_stripe, address_of_stripe}, 1);
  join(PLACING);
  unlock(PLACING);
}
