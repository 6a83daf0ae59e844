/* An OrtAllocator that makes a run live inside a block of the caller's, as TensorRT's
 * set_device_memory does.
 *
 * Between block_begin and block_end, the calling thread's allocations are cut from its block,
 * first fit from the lowest address. So the highest offset reached doesn't depend on the block's
 * size, and is the size that the same run needs next time. All other allocations go to ONNX
 * Runtime's default allocator. The state is per thread, so there are no locks.
 *
 * It is C because callbacks in Python wait for the GIL hundreds of times a run, and can't refuse.
 */
#ifdef __linux__
#define _GNU_SOURCE
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __x86_64__
#define CATCHES_DIVISIONS
#include <ucontext.h>
#endif
#endif
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

/* ONNX Runtime's kernels assume this alignment, and a few read a little past a buffer's end. */
#define ALIGNMENT ((size_t)64)
#define TOO_LARGE (SIZE_MAX / 2)

/* The layout that version 18 of ONNX Runtime's C API reads. */
typedef struct Allocator {
    uint32_t version;
    void *(*alloc)(struct Allocator *, size_t);
    void (*free)(struct Allocator *, void *);
    const void *(*info)(const struct Allocator *);
    void *(*reserve)(struct Allocator *, size_t);
} Allocator;

/* Stands in the first ALIGNMENT bytes of every span, whether in use or a hole. */
typedef struct Span {
    size_t span_bytes;
    size_t asked_bytes;
    struct Span *next_hole;
} Span;

/* Mirrored in blocks.py. */
typedef struct {
    size_t needed_bytes; /* above the block's size if an allocation was refused */
    size_t peak_live_bytes;
    size_t live_bytes;
    size_t bad_divisions;
} Usage;

typedef struct {
    char *base; /* NULL outside a run */
    size_t size_bytes;
    size_t top_bytes; /* everything from here up is free */
    Span *holes;      /* below the top, in address order, never adjacent */
    Usage usage;
    int has_begun; /* with no base, only its signals are caught */
} Block;

static _Thread_local Block current;
static Allocator *fallback;

static char *end_of(Span *span) { return (char *)span + span->span_bytes; }

static Span *cut_from_hole(Block *block, size_t span_bytes) {
    for (Span **link = &block->holes; *link; link = &(*link)->next_hole) {
        Span *hole = *link;
        if (hole->span_bytes < span_bytes) continue;
        *link = hole->next_hole;
        if (hole->span_bytes > span_bytes) {
            Span *rest = (Span *)((char *)hole + span_bytes);
            *rest = (Span){hole->span_bytes - span_bytes, 0, hole->next_hole};
            *link = rest;
        }
        return hole;
    }
    return NULL;
}

static Span *cut_from_top(Block *block, size_t span_bytes) {
    size_t needed_bytes = block->top_bytes + span_bytes + ALIGNMENT;
    if (needed_bytes > block->usage.needed_bytes) block->usage.needed_bytes = needed_bytes;
    if (needed_bytes > block->size_bytes) return NULL;
    Span *span = (Span *)(block->base + block->top_bytes);
    block->top_bytes += span_bytes;
    return span;
}

static void *block_alloc(Allocator *self, size_t size) {
    (void)self;
    Block *block = &current;
    if (!block->base) return fallback->alloc(fallback, size);
    if (size > TOO_LARGE) size = TOO_LARGE;

    size_t span_bytes = ALIGNMENT + (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Span *span = cut_from_hole(block, span_bytes);
    if (!span) span = cut_from_top(block, span_bytes);
    /* ONNX Runtime would crash on NULL; a refusal has to be a C++ exception. Its own allocator
     * throws one when asked for half the address space. */
    if (!span) return fallback->alloc(fallback, TOO_LARGE);

    *span = (Span){span_bytes, size, NULL};
    Usage *usage = &block->usage;
    usage->live_bytes += size;
    if (usage->live_bytes > usage->peak_live_bytes) usage->peak_live_bytes = usage->live_bytes;
    return (char *)span + ALIGNMENT;
}

static void block_free(Allocator *self, void *pointer) {
    (void)self;
    Block *block = &current;
    if (!block->base || (uintptr_t)pointer - (uintptr_t)block->base >= block->size_bytes) {
        fallback->free(fallback, pointer);
        return;
    }
    Span *span = (Span *)((char *)pointer - ALIGNMENT);
    block->usage.live_bytes -= span->asked_bytes;

    Span **link = &block->holes;
    while (*link && end_of(*link) < (char *)span) link = &(*link)->next_hole;
    Span *next = *link;
    if (next && end_of(next) == (char *)span) { /* join the hole below */
        next->span_bytes += span->span_bytes;
        span = next;
        next = span->next_hole;
    }
    if (next && end_of(span) == (char *)next) { /* join the hole above */
        span->span_bytes += next->span_bytes;
        next = next->next_hole;
    }
    if (end_of(span) == block->base + block->top_bytes) {
        block->top_bytes -= span->span_bytes;
        *link = NULL;
    } else {
        span->next_hole = next;
        *link = span;
    }
}

static const void *block_info(const Allocator *self) {
    (void)self;
    return fallback->info(fallback);
}

#ifdef CATCHES_DIVISIONS
/* An x86 traps where an integer division overflows, as a caller can have Div do with the
 * smallest integer and -1. During a run, the division gives 0 instead, and the run fails after it
 * has ended. Arm doesn't trap there, so the kernels are written to go on. */
static struct sigaction former_action;

/* 0 unless it is DIV or IDIV: prefixes, the opcode, ModRM, and what that says follows. */
static size_t division_length(const uint8_t *code) {
    size_t length = 0;
    while (code[length] == 0x66 || (code[length] & 0xf0) == 0x40) length++;
    if ((code[length] & 0xfe) != 0xf6 || (code[length + 1] & 0x30) != 0x30) return 0;
    uint8_t mode = code[length + 1] >> 6, base = code[length + 1] & 7;
    length += 2;
    if (mode != 3 && base == 4) base = code[length++] & 7;
    return length + (mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0);
}

static void on_division(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP];
    size_t length = info->si_code == FPE_INTDIV && current.has_begun ? division_length(code) : 0;
    if (!length) {
        sigaction(number, &former_action, NULL);
        raise(number);
        return;
    }
    while (*code == 0x66 || (*code & 0xf0) == 0x40) code++;
    if (*code == 0xf6) registers[REG_RAX] &= ~0xffffL; /* of bytes: both results are in AX */
    else registers[REG_RAX] = registers[REG_RDX] = 0;
    registers[REG_RIP] += (greg_t)length;
    current.usage.bad_divisions++;
}

static void catch_divisions(void) {
    struct sigaction action = {.sa_sigaction = on_division, .sa_flags = SA_SIGINFO};
    sigaction(SIGFPE, &action, &former_action);
}
#else
static void catch_divisions(void) {}
#endif

#ifdef __linux__
/* ONNX Runtime maps a model's weights while it loads them, and reading past the end of a file that
 * has been truncated meanwhile raises SIGBUS. Such a page becomes zeros instead. The loader sees
 * that the file has changed, and throws the session away. */
static struct sigaction former_bus_action;
static size_t page_bytes;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    void *page = (void *)((uintptr_t)info->si_addr / page_bytes * page_bytes);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (info->si_code == BUS_ADRERR && current.has_begun && !current.base &&
        mmap(page, page_bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED)
        return;
    sigaction(number, &former_bus_action, NULL);
    raise(number);
}

static void catch_truncations(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    sigaction(SIGBUS, &action, &former_bus_action);
}
#else
static void catch_truncations(void) {}
#endif

/* Called once, before any session exists. */
EXPORT Allocator *block_allocator(Allocator *default_allocator) {
    static Allocator allocator = {18, block_alloc, block_free, block_info, block_alloc};
    fallback = default_allocator;
    catch_divisions();
    catch_truncations();
    return &allocator;
}

/* Starts empty, whatever a failed run left behind. */
EXPORT void block_begin(char *base, size_t size_bytes) {
    current = (Block){.base = base, .size_bytes = size_bytes, .has_begun = 1};
}

EXPORT Usage block_end(void) {
    current.base = NULL;
    current.has_begun = 0;
    return current.usage;
}
