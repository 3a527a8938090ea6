// Threads that stay on their NUMA nodes, and work through jobs while the caller drives its device.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_PHASES 5
#define PRIVATE __attribute__((visibility("hidden")))

// Tasks that may run in any order. No result depends on which thread runs which.
typedef struct {
  int tasks;
  void (*run)(int task);
  const void *(*address)(int task);  // of the memory that decides the task's node; may be NULL
} Phase;

// One job of each kind runs at a time. A device waits for copies, so they go first.
enum Kind { COPYING, MULTIPLYING, KINDS };

// Phases run one after another. The kind's last job must have been joined. Returns 0, or -1 for want of memory.
PRIVATE int submit(enum Kind kind, const Phase *phases, int count);

// Takes part in the job until it is done.
PRIVATE void join(enum Kind kind);

// Callers take turns with each kind of job.
PRIVATE void lock(enum Kind kind);
PRIVATE void unlock(enum Kind kind);

// For how long the workers wait for another job before they sleep.
PRIVATE void stay_awake(int microseconds);

int thread_count(void);
