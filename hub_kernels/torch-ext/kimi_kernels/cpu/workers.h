// Threads that stay on their NUMA nodes, and work through jobs while the caller drives its device.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_PHASES 5
#define STRIPE (1 << 21)  // bytes that lie on one node, as in experts.py; a multiple of every size of ordinary page
#define PRIVATE __attribute__((visibility("hidden")))

// Tasks that may run in any order. No result depends on which thread runs which.
typedef struct {
  int tasks;
  void (*run)(int task);
  const void *(*address)(int task);  // of the memory that decides the task's node; may be NULL
} Phase;

// One job of each kind runs at a time, and the earlier kinds go first. Tasks for PLACING never leave their nodes.
enum Kind { COPYING, MULTIPLYING, PLACING, KINDS };

// Phases run one after another. The kind's last job must have been joined.
PRIVATE void submit(enum Kind kind, const Phase *phases, int count);

// Runs the phases on the calling thread alone.
PRIVATE void run_here(const Phase *phases, int count);

// Takes part in the job until it is done.
PRIVATE void join(enum Kind kind);

// Callers take turns with each kind of job.
PRIVATE void lock(enum Kind kind);
PRIVATE void unlock(enum Kind kind);

// Workers that are awake stay so for this long, from now and from the end of each job.
PRIVATE void stay_awake(int microseconds);

int thread_count(void);
