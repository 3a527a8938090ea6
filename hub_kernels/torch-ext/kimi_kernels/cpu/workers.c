#define _GNU_SOURCE
#include "workers.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "vectors.h"

#define MAX_NODES 32
#define HUGE_PAGE_BITS 21
#define PIECE (1 << 18)  // bytes to a task of a copy

typedef struct { _Alignas(128) atomic_int value; } Counter;  // alone in its cache line

typedef struct {
  Phase phase;
  int *order, room;  // the tasks, sorted by node
  int starts[MAX_NODES + 1];
  Counter taken[MAX_NODES], done;
} Queue;

typedef struct {
  Queue queues[MAX_PHASES];
  int phases;
  Counter number;    // odd while the job is open
  Counter visitors;  // workers that may be reading it
} Job;

static Job jobs[KINDS];
static int nodes = 1, threads = 1;
static Counter submitted, sleepers, linger;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wakeup = PTHREAD_COND_INITIALIZER;
static pthread_mutex_t callers[KINDS] = {[0 ... KINDS - 1] = PTHREAD_MUTEX_INITIALIZER};

void lock(enum Kind kind) { pthread_mutex_lock(&callers[kind]); }

void unlock(enum Kind kind) { pthread_mutex_unlock(&callers[kind]); }

int thread_count(void) { return threads; }

// Huge pages belong to the nodes in turn. The kernel puts a page where it is first touched, which this rule decides
// too, so no privilege is needed, and each expert is spread over all nodes.
static int node_of(const Phase *phase, int task) {
  return (phase->address ? (uintptr_t)phase->address(task) >> HUGE_PAGE_BITS : (uintptr_t)task) % nodes;
}

// Spinning must not starve the thread that launches the device's work, or a worker that holds the last task.
static void relax(unsigned *spins) {
#if defined(__aarch64__)
  __asm__ volatile("yield");
#else
  __builtin_ia32_pause();
#endif
  if (++*spins % 64 == 0) sched_yield();
}

static void visit(enum Kind kind, int node, int *seen);

// A thread takes its own node's tasks, and then helps the other nodes.
static void work(enum Kind kind, int node, int *seen) {
  for (Queue *queue = jobs[kind].queues; queue < jobs[kind].queues + jobs[kind].phases; queue++) {
    int done = 0;
    for (int turn = 0; turn < nodes; turn++) {
      int at = (node + turn) % nodes, first = queue->starts[at], count = queue->starts[at + 1] - first, next;
      atomic_int *taken = &queue->taken[at].value;
      while (atomic_load(taken) < count && (next = atomic_fetch_add(taken, 1)) < count) {
        queue->phase.run(nodes > 1 ? queue->order[first + next] : next);
        done++;
        if (kind != COPYING && seen) visit(COPYING, node, seen);
      }
    }
    if (done) atomic_fetch_add(&queue->done.value, done);
    for (unsigned spins = 0; atomic_load(&queue->done.value) < queue->phase.tasks; relax(&spins))
      if (kind != COPYING && seen) visit(COPYING, node, seen);
  }
}

// `seen` has the number of the last job of each kind that this worker took part in.
static void visit(enum Kind kind, int node, int *seen) {
  Job *job = &jobs[kind];
  int number = atomic_load(&job->number.value);
  if (number % 2 == 0 || number == seen[kind]) return;
  atomic_fetch_add(&job->visitors.value, 1);
  if (atomic_load(&job->number.value) == number) work(kind, node, seen);
  atomic_fetch_sub(&job->visitors.value, 1);
  seen[kind] = number;
}

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

static void *serve(void *node) {
  for (int seen[KINDS] = {0};;) {
    int count = atomic_load(&submitted.value);
    for (enum Kind kind = 0; kind < KINDS; kind++) visit(kind, (intptr_t)node, seen);

    // Waking takes about as long as an expert does, so workers stay up for the next layer.
    int64_t bedtime = microseconds() + atomic_load(&linger.value);
    for (unsigned spins = 0; atomic_load(&submitted.value) == count && microseconds() < bedtime;) relax(&spins);
    if (atomic_load(&submitted.value) != count) continue;
    pthread_mutex_lock(&mutex);
    atomic_fetch_add(&sleepers.value, 1);
    while (atomic_load(&submitted.value) == count) pthread_cond_wait(&wakeup, &mutex);
    atomic_fetch_sub(&sleepers.value, 1);
    pthread_mutex_unlock(&mutex);
  }
  return NULL;
}

static int sort_by_node(Queue *queue) {
  int tasks = queue->phase.tasks, next[MAX_NODES] = {0};
  if (nodes == 1) return queue->starts[1] = tasks, 0;
  if (tasks > queue->room) {
    free(queue->order);
    queue->order = malloc(tasks * sizeof(int));
    if (!(queue->room = queue->order ? tasks : 0)) return -1;
  }
  for (int task = 0; task < tasks; task++) next[node_of(&queue->phase, task)]++;
  for (int node = 0; node < nodes; node++) {
    queue->starts[node + 1] = queue->starts[node] + next[node];
    next[node] = queue->starts[node];
  }
  for (int task = 0; task < tasks; task++) queue->order[next[node_of(&queue->phase, task)]++] = task;
  return 0;
}

int submit(enum Kind kind, const Phase *phases, int count) {
  Job *job = &jobs[kind];
  for (int index = 0; index < count; index++) {
    Queue *queue = &job->queues[index];
    queue->phase = phases[index];
    if (sort_by_node(queue)) return -1;
    for (int node = 0; node < nodes; node++) atomic_store(&queue->taken[node].value, 0);
    atomic_store(&queue->done.value, 0);
  }
  job->phases = count;
  atomic_fetch_add(&job->number.value, 1);
  atomic_fetch_add(&submitted.value, 1);
  if (atomic_load(&sleepers.value)) {
    pthread_mutex_lock(&mutex);
    pthread_cond_broadcast(&wakeup);
    pthread_mutex_unlock(&mutex);
  }
  return 0;
}

void join(enum Kind kind) {
  Job *job = &jobs[kind];
  if (atomic_load(&job->number.value) % 2 == 0) return;
  work(kind, 0, NULL);
  atomic_fetch_add(&job->number.value, 1);
  for (unsigned spins = 0; atomic_load(&job->visitors.value);) relax(&spins);
}

// Threads do not survive a fork. The child's caller works alone.
static void forget_workers(void) {
  for (enum Kind kind = 0; kind < KINDS; kind++) jobs[kind].number.value = jobs[kind].visitors.value = 0;
  nodes = threads = 1;
  sleepers.value = 0;
  mutex = callers[COPYING] = callers[MULTIPLYING] = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  wakeup = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

// Adds a node, with `workers` threads that keep to its `cores`. Returns the threads so far, the caller included.
int add_node(int node, const int32_t *cores, int core_count, int workers) {
  static int registered;
  if (!registered++) pthread_atfork(NULL, NULL, forget_workers);
  if (node < MAX_NODES) nodes = node + 1;
  sigset_t all, before;  // signals are for Python's main thread
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; workers-- && !pthread_create(&thread, NULL, serve, (void *)(intptr_t)(node % MAX_NODES));) {
#if defined(__linux__)
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int index = 0; index < core_count; index++) CPU_SET(cores[index], &allowed);
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
#endif
    threads++;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return threads;
}

void stay_awake(int microseconds) { atomic_store(&linger.value, microseconds); }

typedef struct { char *to; const char *from; int64_t bytes; } Span;

static Span *pieces;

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
      bytes = PIECE - ((uintptr_t)(span->to ? span->to : span->from) + at) % PIECE;  // none crosses a huge page
      bytes = bytes < span->bytes - at ? bytes : span->bytes - at;
      cut[phase.tasks++] = (Span){span->to ? span->to + at : NULL, span->from + at, bytes};
    }
  lock(COPYING);
  pieces = cut;
  int failed = submit(COPYING, &phase, 1);
  join(COPYING);
  unlock(COPYING);
  free(cut);
  return failed;
}
