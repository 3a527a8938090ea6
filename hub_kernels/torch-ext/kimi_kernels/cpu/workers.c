// Whoever finishes a phase's last task opens the next phase. So nobody ever waits for a thread that holds no task,
// which may be asleep or have lost its core.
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
// Microseconds of spinning before a core is offered to other threads. An idle worker must not starve the thread that
// drives the device. A caller that gives way may lose a whole time slice, so it waits longer.
#define WORKERS_PATIENCE 5
#define CALLERS_PATIENCE 100

typedef struct { _Alignas(128) _Atomic int64_t value; } Counter;  // alone in its cache line

typedef struct {
  Phase phase;
  int *order, room;  // the tasks, sorted by node
  int starts[MAX_NODES + 1];
} Queue;

typedef struct {
  Queue queues[MAX_PHASES];
  const Queue *open, *end;
  Counter untaken[MAX_NODES], unfinished;  // of the open phase, which a thread may look at only while it holds a task
  Counter running;
} Job;

static Job jobs[KINDS];
static atomic_int nodes = 1;  // the first workers run while later nodes are added
static int threads = 1, workers_on[MAX_NODES];
static Counter opened, has_sleepers, linger, bedtime;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wakeup = PTHREAD_COND_INITIALIZER;
static pthread_mutex_t callers[KINDS] = {[0 ... KINDS - 1] = PTHREAD_MUTEX_INITIALIZER};

void lock(enum Kind kind) { pthread_mutex_lock(&callers[kind]); }

void unlock(enum Kind kind) { pthread_mutex_unlock(&callers[kind]); }

int thread_count(void) { return threads; }

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

void stay_awake(int time) {
  atomic_store(&linger.value, time);
  atomic_store(&bedtime.value, microseconds() + time);
}

// A caller may flush subnormals to zero, and results would then depend on which tasks it took.
#if defined(__aarch64__)
#define STANDARD_ARITHMETIC 0

static uint64_t swap_arithmetic(uint64_t mode) {
  uint64_t before;
  __asm__ volatile("mrs %0, fpcr" : "=r"(before));
  if (mode != before) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  return before;
}

static void relax(void) { __asm__ volatile("yield"); }
#else
#define STANDARD_ARITHMETIC 0x1f80

static uint64_t swap_arithmetic(uint64_t mode) {
  uint64_t before = _mm_getcsr();
  _mm_setcsr(mode);
  return before;
}

static void relax(void) { _mm_pause(); }
#endif

// Stripes of memory belong to the nodes in turn. The kernel puts a page where it is first touched, which this rule
// decides too, so no privilege is needed, and each expert is spread over all of this process's nodes.
static int node_of(const Phase *phase, int task) {
  return (phase->address ? (uintptr_t)phase->address(task) / STRIPE : (uintptr_t)task) % nodes;
}

static void open_phase(Job *job, const Queue *queue) {
  while (queue < job->end && !queue->phase.tasks) queue++;
  if (queue == job->end) {
    atomic_store(&bedtime.value, microseconds() + atomic_load(&linger.value));
    atomic_store(&job->running.value, 0);
    return;
  }
  int starts[MAX_NODES + 1];  // the job may be over as soon as its last tasks are on offer
  memcpy(starts, queue->starts, sizeof starts);
  job->open = queue;
  atomic_store(&job->unfinished.value, queue->phase.tasks);
  for (int node = 0; node < nodes; node++)
    if (starts[node + 1] > starts[node]) atomic_store(&job->untaken[node].value, starts[node + 1] - starts[node]);
  atomic_fetch_add(&opened.value, 1);
}

// Runs one node's tasks until none is left, or another job has new ones. Returns whether it ran any.
static int take_tasks(Job *job, int node) {
  _Atomic int64_t *untaken = &job->untaken[node].value;
  int64_t seen = atomic_load(&opened.value), done = 0;
  for (int64_t left; atomic_load(untaken) > 0 && (left = atomic_fetch_sub(untaken, 1)) > 0;) {
    int place = job->open->starts[node + 1] - left;
    job->open->phase.run(nodes > 1 ? job->open->order[place] : place);
    done++;
    if (atomic_load(&opened.value) != seen) break;
  }
  if (done && atomic_fetch_sub(&job->unfinished.value, done) == done) open_phase(job, job->open + 1);
  return done > 0;
}

// A worker takes its own node's tasks, and then helps the other nodes.
static int work(int home) {
  for (enum Kind kind = 0; kind < KINDS; kind++)
    for (int turn = 0; turn < (kind == PLACING ? 1 : nodes); turn++)
      if (take_tasks(&jobs[kind], (home + turn) % nodes)) return 1;
  return 0;
}

// Waking takes longer than a small job does, so workers stay up for the next layer.
static int may_sleep(void) {
  for (enum Kind kind = 0; kind < KINDS; kind++)
    if (atomic_load(&jobs[kind].running.value)) return 0;
  return microseconds() >= atomic_load(&bedtime.value);
}

static void await_tasks(int64_t seen) {
  do {
    for (int64_t end = microseconds() + WORKERS_PATIENCE; microseconds() < end; relax())
      if (atomic_load(&opened.value) != seen) return;
    sched_yield();
  } while (atomic_load(&opened.value) == seen && !may_sleep());
  if (atomic_load(&opened.value) != seen) return;
  pthread_mutex_lock(&mutex);
  while (atomic_store(&has_sleepers.value, 1), atomic_load(&opened.value) == seen) pthread_cond_wait(&wakeup, &mutex);
  pthread_mutex_unlock(&mutex);
}

static void *serve(void *node) {
  swap_arithmetic(STANDARD_ARITHMETIC);
  for (;;) {
    int64_t seen = atomic_load(&opened.value);
    if (!work((intptr_t)node)) await_tasks(seen);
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

void run_here(const Phase *phases, int count) {
  uint64_t mode = swap_arithmetic(STANDARD_ARITHMETIC);
  for (const Phase *phase = phases; phase < phases + count; phase++)
    for (int task = 0; task < phase->tasks; task++) phase->run(task);
  swap_arithmetic(mode);
}

void submit(enum Kind kind, const Phase *phases, int count) {
  Job *job = &jobs[kind];
  for (int index = 0; index < count; index++) {
    job->queues[index].phase = phases[index];
    if (sort_by_node(&job->queues[index])) {  // for want of memory
      run_here(phases, count);
      return;
    }
  }
  job->end = job->queues + count;
  atomic_store(&job->running.value, 1);
  open_phase(job, job->queues);
  if (atomic_exchange(&has_sleepers.value, 0)) {
    pthread_mutex_lock(&mutex);  // whoever is about to sleep is then asleep
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&wakeup);
  }
}

void join(enum Kind kind) {
  Job *job = &jobs[kind];
  uint64_t mode = swap_arithmetic(STANDARD_ARITHMETIC);
  for (int64_t busy = microseconds(); atomic_load(&job->running.value); relax()) {
    for (int node = 0; node < nodes; node++)
      if ((kind != PLACING || !workers_on[node]) && take_tasks(job, node)) busy = microseconds();
    if (microseconds() - busy > CALLERS_PATIENCE) sched_yield();
  }
  swap_arithmetic(mode);
}

// Threads do not survive a fork. The child's caller works alone.
static void forget_workers(void) {
  memset(jobs, 0, sizeof jobs);
  memset(workers_on, 0, sizeof workers_on);
  nodes = threads = 1;
  has_sleepers.value = 0;
  for (enum Kind kind = 0; kind < KINDS; kind++) callers[kind] = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  wakeup = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

// Signals are for Python's main thread.
static int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int failed = pthread_create(thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return failed;
}

typedef struct { void *_Atomic argument; void (*function)(void *); } Doorbell;

// It never sleeps for long, so nothing has to wake it, and no device can be left waiting.
static void *answer(void *given) {
  Doorbell *bell = given;
  for (int64_t rung = 0;;) {
    void *argument = atomic_load(&bell->argument);
    if (argument) {
      bell->function(argument);
      atomic_store(&bell->argument, NULL);
      rung = microseconds();
    }
    int64_t idle = microseconds() - rung;
    if (idle < 10000) sched_yield();
    else nanosleep(&(struct timespec){0, idle < 1000000 ? 200000 : 5000000}, NULL);
  }
  return NULL;
}

// Gives `size` aligned bytes, or NULL. Whoever writes an argument to the first word finds it zero after the call.
void *new_doorbell(void (*function)(void *), int64_t size) {
  Doorbell *bell = aligned_alloc(size, size);
  pthread_t thread;
  if (bell) *bell = (Doorbell){NULL, function};
  return bell && !start_thread(&thread, answer, bell) ? bell : NULL;
}

// Adds a node, with `workers` threads that keep to its `cores`. Returns the threads so far, the caller included.
int add_node(int node, const int32_t *cores, int core_count, int workers) {
  static int registered;
  if (!registered++) pthread_atfork(NULL, NULL, forget_workers);
  if (node < MAX_NODES) nodes = node + 1;
  for (pthread_t thread; workers-- && !start_thread(&thread, serve, (void *)(intptr_t)(node % MAX_NODES));) {
#if defined(__linux__)
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int index = 0; index < core_count; index++) CPU_SET(cores[index], &allowed);
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
#endif
    threads++, workers_on[node % MAX_NODES]++;
  }
  return threads;
}

int node_count(void) { return nodes; }
