/* BY_WIDTH(lanes, function)(...) calls the widest form that a CPU with that many lanes can run. */

#define WIDE(name) WIDE_(name, WIDTH)
#define WIDE_(name, width) WIDE__(name, width)
#define WIDE__(name, width) name##_##width

#ifdef __GNUC__
#define NARROWEST 4
#else
#define NARROWEST 1
#endif
#define WIDTH NARROWEST
#define ISA
#include "wide.inc"

#if ON_X86_64
#define WIDTH 8
#define ISA __attribute__((target("avx2")))
#include "wide.inc"
#define WIDTH 16
#define ISA __attribute__((target("avx512f")))
#include "wide.inc"
#define BY_WIDTH(lanes, name) ((lanes) == 16 ? name##_16 : (lanes) == 8 ? name##_8 : name##_4)
#else
#define BY_WIDTH(lanes, name) ((void)(lanes), WIDE_(name, NARROWEST))
#endif
