/* A GPU for tests, on the CPU. Threads are fibers that meet at barriers and shuffles.
 *
 * Kernels are compiled with -fsanitize=thread, but the calls that this puts before each access come
 * here. They find races whatever order the threads ran in, and reads of what was never written. */
#pragma once
#include <cstddef>
#include <cstdint>

struct Index { unsigned x, y; };
struct Place { Index thread, block, threads, blocks; };
using Kernel = void (*)(void *, void *, void *, void *, void *, int, int);
struct Call { Kernel kernel; void *pointers[5]; int pitch, count; };
struct Range { char *start, *stop; };

extern "C" {
extern Place emulated_place;
void emulated_barrier();
uint32_t emulated_shuffle(uint32_t value, int distance);
const char *emulated_fault(); /* the first since it was last called, or null */
}

void fault(const char *what);
bool faulted();
void *allocate(size_t size, bool pinned);
bool release(void *start);
enum class Memory { UNKNOWN, DEVICE, PINNED };
Memory kind_of(const void *start, size_t size);
void mark_written(const void *start, size_t size);
void run_grid(Index blocks, unsigned threads, Range shared, Call call);
