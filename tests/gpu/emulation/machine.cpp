#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

Place emulated_place;
static const char *first_fault;
void fault(const char *what) { first_fault = first_fault ? first_fault : what; }
bool faulted() { return first_fault; }
const char *emulated_fault() { return std::exchange(first_fault, nullptr); }

/* Memory. An epoch is the time between two barriers of one block. */

struct Touch { uint32_t epoch, thread; };
struct History { Touch write, read; };
struct Region { char *start; bool pinned; std::vector<History> bytes; };
constexpr uint32_t NEVER = 0, BY_HOST = 1, SEVERAL = ~0u;
static std::map<const char *, Region> regions;
static Region shared;
static uint32_t epoch = BY_HOST, block_epoch, launch_epoch;

static bool holds(const Region &region, const char *start, size_t size) {
  return start >= region.start && start + size <= region.start + region.bytes.size();
}
static Region *region_of(const void *start, size_t size) {
  auto after = regions.upper_bound((const char *)start);
  if (after == regions.begin()) return nullptr;
  return holds((--after)->second, (const char *)start, size) ? &after->second : nullptr;
}

void *allocate(size_t size, bool pinned) {
  char *start = (char *)aligned_alloc(256, size / 256 * 256 + 512);
  memset(start, 0xFF, size);
  regions[start] = {start, pinned, std::vector<History>(size, {{pinned ? BY_HOST : NEVER}})};
  return start;
}
bool release(void *start) { return regions.erase((char *)start) && (free(start), true); }
Memory kind_of(const void *start, size_t size) {
  const Region *region = region_of(start, size);
  return !region ? Memory::UNKNOWN : region->pinned ? Memory::PINNED : Memory::DEVICE;
}
void mark_written(const void *start, size_t size) {
  if (Region *region = region_of(start, size))
    std::fill_n(&region->bytes[(const char *)start - region->start], size, History{{BY_HOST}});
}

static bool in_other_block(Touch touch) { return touch.epoch >= launch_epoch && touch.epoch < block_epoch; }
static bool unordered(Touch touch) {
  return in_other_block(touch) || (touch.epoch == epoch && touch.thread != emulated_place.thread.x);
}

constexpr size_t WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10;
static char stacks[MOST_THREADS][STACK_BYTES];
static Call running;

static void access(const char *start, size_t size, size_t alignment, bool writes) {
  const char *place = (const char *)&emulated_place;
  if (!running.kernel) return; /* the launcher is compiled with its kernels */
  if (start >= stacks[0] && start < stacks[0] + sizeof stacks) return;
  if (start >= place && start < place + sizeof emulated_place) return;
  Region *region = holds(shared, start, size) ? &shared : region_of(start, size);
  if (!region) return fault("out of bounds");
  if ((uintptr_t)start % alignment) return fault("misaligned");
  const Touch now{epoch, emulated_place.thread.x};
  for (History *byte = &region->bytes[start - region->start]; size--; byte++) {
    if (unordered(byte->write) || (writes && unordered(byte->read))) return fault("race");
    if (!writes && byte->write.epoch == NEVER) return fault("read before written");
    if (writes) byte->write = now;
    else if (!unordered(byte->read)) byte->read = now;
    else byte->read.thread = SEVERAL;
  }
}

#define HOOKS(size)                                                               \
  void __tsan_read##size(char *at) { access(at, size, size, false); }            \
  void __tsan_write##size(char *at) { access(at, size, size, true); }
extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(char *at, size_t size) { access(at, size, 1, false); }
void __tsan_write_range(char *at, size_t size) { access(at, size, 1, true); }
void __tsan_init() {}
}

/* Threads. They switch with _setjmp, since swapcontext makes a system call. */

enum Stop { AT_BARRIER, AT_SHUFFLE, FINISHED };
struct Thread { jmp_buf resume; bool started; Stop stop; uint32_t given, taken; int distance; };
static Thread threads[MOST_THREADS];
static jmp_buf scheduler;

static Thread &stop_at(Stop stop) {
  threads[emulated_place.thread.x].stop = stop;
  if (!_setjmp(threads[emulated_place.thread.x].resume)) _longjmp(scheduler, 1);
  return threads[emulated_place.thread.x];
}
void emulated_barrier() { stop_at(AT_BARRIER); }
uint32_t emulated_shuffle(uint32_t value, int distance) {
  Thread &thread = threads[emulated_place.thread.x];
  thread.given = value, thread.distance = distance;
  return stop_at(AT_SHUFFLE).taken;
}

static void serve() {
  for (void **p = running.pointers;; stop_at(FINISHED))
    running.kernel(p[0], p[1], p[2], p[3], p[4], running.pitch, running.count);
}

static void resume(unsigned index) {
  emulated_place.thread.x = index;
  if (_setjmp(scheduler)) return;
  if (std::exchange(threads[index].started, true)) _longjmp(threads[index].resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index], context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

static bool agree(const Thread *first, size_t count) {
  return std::all_of(first, first + count, [&](const Thread &t) { return t.stop == first->stop; });
}

static bool run_warp(unsigned first) {
  for (Thread *warp = threads + first;;) {
    for (unsigned lane = 0; lane < WARP; lane++) resume(first + lane);
    if (!agree(warp, WARP)) return false;
    if (warp->stop != AT_SHUFFLE) return true;
    for (unsigned lane = 0; lane < WARP; lane++) warp[lane].taken = warp[lane ^ warp[lane].distance].given;
  }
}

static bool run_block(unsigned count) {
  block_epoch = epoch + 1;
  std::fill(shared.bytes.begin(), shared.bytes.end(), History{});
  do {
    epoch++;
    for (unsigned first = 0; first < count; first += WARP)
      if (!run_warp(first)) return false;
    if (!agree(threads, count)) return false;
  } while (threads->stop != FINISHED);
  return true;
}

void run_grid(Index blocks, unsigned count, Range in_block, Call call) {
  running = call, launch_epoch = epoch + 1;
  shared = {in_block.start, false, std::vector<History>(in_block.stop - in_block.start)};
  for (unsigned at = 0; at < blocks.x * blocks.y && !faulted(); at++) {
    emulated_place = {{}, {at % blocks.x, at / blocks.x}, {count, 1}, blocks};
    if (run_block(count)) continue;
    fault("threads diverge at a barrier or a shuffle");
    for (Thread &thread : threads) thread.started = false;
  }
  running = {};
}
