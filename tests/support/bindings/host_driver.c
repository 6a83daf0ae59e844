/* A test double of libcuda.so.1 in host memory, on which the real pycuda and cuda-bindings run.
 *
 * It is no GPU and runs no kernel. It has only the calls that our CUDA layer makes, and follows the
 * driver's documentation where a caller's mistake would otherwise go unseen: a call needs a current
 * context, a copy must lie within an allocation, and a pinned copy happens only when waited for.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TOTAL ((size_t)1 << 30)
#define FAILING ((size_t)1 << 50) /* Allocating this much, and n more, fails with status n. */
#define DEPTH 64
#define OK CUDA_SUCCESS
#define NEED(condition, error) if (!(condition)) return CUDA_ERROR_##error
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define ON_DEVICE(d) LOCKED; NEED(initialized, NOT_INITIALIZED); NEED(d == 0, INVALID_DEVICE)
#define IN_CONTEXT LOCKED; NEED(depth, INVALID_CONTEXT); NEED(primary.users, CONTEXT_IS_DESTROYED)
/* Waiting for a stream that is being captured fails, and spoils the capture. */
#define NOT_CAPTURING(s) \
    if (s && s->graph) return s->spoilt = 1, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

struct copy { void *to; const void *from; size_t size; };
struct CUgraph_st { struct copy *copies; size_t count; };
struct CUgraphExec_st { struct CUgraph_st graph; };
struct CUstream_st { CUgraph graph; int spoilt; };
static struct CUctx_st { int users; } primary;
static struct block { char *start; size_t size; int pinned; struct block *next; } *blocks;
static struct CUgraph_st pending;
static size_t used;
static int initialized;
static __thread int depth;
static __thread CUstream capturing;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void unlock(int *held) { pthread_mutex_unlock(&mutex); }

static CUresult append(CUgraph to, const struct copy *copies, size_t count) {
    to->copies = realloc(to->copies, (to->count + count + 1) * sizeof *copies);
    for (size_t i = 0; i < count; i++) to->copies[to->count++] = copies[i];
    return OK;
}

static CUresult finish(void) {
    for (struct copy *c = pending.copies; pending.count; c++, pending.count--)
        memmove(c->to, c->from, c->size);
    return OK;
}

static int allocated(const char *start, size_t size, int pinned) {
    for (struct block *b = blocks; b; b = b->next)
        if (b->pinned == pinned && b->start <= start && start + size <= b->start + b->size)
            return 1;
    return 0;
}

static CUresult allocate(void **start, size_t size, int pinned) {
    IN_CONTEXT;
    NOT_CAPTURING(capturing);
    NEED(size || pinned, INVALID_VALUE);
    if (size > FAILING && size < FAILING + 1000) return size - FAILING;
    NEED(size <= TOTAL - (pinned ? 0 : used) && !posix_memalign(start, 512, size), OUT_OF_MEMORY);
    struct block *b = malloc(sizeof *b);
    *b = (struct block){*start, size, pinned, blocks};
    blocks = b;
    used += pinned ? 0 : size;
    return OK;
}

static CUresult release(void *start, int pinned) {
    IN_CONTEXT;
    NOT_CAPTURING(capturing);
    struct block **link = &blocks, *b;
    while ((b = *link) && (b->start != start || b->pinned != pinned)) link = &b->next;
    NEED(b, INVALID_VALUE);
    finish();
    *link = b->next;
    used -= pinned ? 0 : b->size;
    return free(start), free(b), OK;
}

static CUresult enqueue(struct copy c, const void *device, const void *host, CUstream s) {
    IN_CONTEXT;
    NEED(!c.size || allocated(device, c.size, 0), INVALID_VALUE);
    if (s && s->graph) return append(s->graph, &c, 1);
    append(&pending, &c, 1);
    return allocated(host, c.size, 1) ? OK : finish();
}

CUresult cuInit(unsigned flags) { NEED(!flags, INVALID_VALUE); return initialized = 1, OK; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, OK; }
CUresult cuDeviceGetCount(int *count) { ON_DEVICE(0); return *count = 1, OK; }
CUresult cuDeviceGet(CUdevice *d, int ordinal) { ON_DEVICE(ordinal); return *d = 0, OK; }
CUresult cuDeviceTotalMem(size_t *size, CUdevice d) { ON_DEVICE(d); return *size = TOTAL, OK; }
CUresult cuDeviceGetUuid(CUuuid *id, CUdevice d) { ON_DEVICE(d); return memset(id, 0xab, 16), OK; }
CUresult cuDeviceGetName(char *name, int length, CUdevice d) {
    ON_DEVICE(d);
    return snprintf(name, length, "Host-memory test double"), OK;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice d) {
    ON_DEVICE(d);
    *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
           : which == CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY ? 1
           : which == CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT ? 512 : 0;
    return OK;
}
CUresult cuGetErrorString(CUresult error, const char **text) {
    static char texts[1000][32];
    LOCKED;
    NEED(error < 1000, INVALID_VALUE);
    snprintf(texts[error], sizeof *texts, "the double's error %d", error);
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : texts[error];
    return OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) {
    ON_DEVICE(d);
    return primary.users++, *c = &primary, OK;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice d) {
    ON_DEVICE(d);
    NEED(primary.users, INVALID_CONTEXT);
    return primary.users--, OK;
}
CUresult cuCtxPushCurrent(CUcontext c) {
    NEED(c == &primary && depth < DEPTH, INVALID_CONTEXT);
    return depth++, OK;
}
CUresult cuCtxPopCurrent(CUcontext *c) {
    NEED(depth, INVALID_CONTEXT);
    if (c) *c = &primary;
    return depth--, OK;
}
CUresult cuCtxGetCurrent(CUcontext *c) { return *c = depth ? &primary : NULL, OK; }

CUresult cuMemGetInfo(size_t *left, size_t *total) {
    IN_CONTEXT;
    return *left = TOTAL - used, *total = TOTAL, OK;
}
CUresult cuMemAlloc(CUdeviceptr *start, size_t size) { return allocate((void **)start, size, 0); }
CUresult cuMemAllocManaged(CUdeviceptr *start, size_t size, unsigned flags) {
    NEED(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, INVALID_VALUE);
    return cuMemAlloc(start, size);
}
CUresult cuMemHostAlloc(void **start, size_t size, unsigned f) { return allocate(start, size, 1); }
CUresult cuMemFree(CUdeviceptr start) { return release((void *)start, 0); }
CUresult cuMemFreeHost(void *start) { return release(start, 1); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream s) {
    return enqueue((struct copy){(void *)to, from, size}, (void *)to, from, s);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream s) {
    return enqueue((struct copy){to, (void *)from, size}, (void *)from, to, s);
}

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
    IN_CONTEXT;
    return *s = calloc(1, sizeof **s), OK;
}
CUresult cuStreamDestroy(CUstream s) { IN_CONTEXT; return free(s), OK; }
CUresult cuStreamSynchronize(CUstream s) { IN_CONTEXT; NOT_CAPTURING(s); return finish(); }
CUresult cuStreamQuery(CUstream s) { return cuStreamSynchronize(s); }
CUresult cuEventCreate(CUevent *e, unsigned f) { IN_CONTEXT; return *e = malloc(1), OK; }
CUresult cuEventDestroy(CUevent e) { IN_CONTEXT; return free(e), OK; }
CUresult cuEventRecord(CUevent e, CUstream s) { IN_CONTEXT; return OK; }
CUresult cuEventSynchronize(CUevent e) { IN_CONTEXT; return finish(); }

CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    NEED(s, STREAM_CAPTURE_UNSUPPORTED);
    NEED(!s->graph, ILLEGAL_STATE);
    *s = (struct CUstream_st){calloc(1, sizeof *s->graph)};
    return capturing = mode == CU_STREAM_CAPTURE_MODE_RELAXED ? NULL : s, OK;
}
CUresult cuStreamEndCapture(CUstream s, CUgraph *g) {
    IN_CONTEXT;
    NEED(s && s->graph, ILLEGAL_STATE);
    *g = s->spoilt ? NULL : s->graph;
    s->graph = NULL, capturing = NULL;
    return *g ? OK : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
CUresult cuGraphInstantiate(CUgraphExec *x, CUgraph g, unsigned long long flags) {
    IN_CONTEXT;
    NEED(g, INVALID_VALUE);
    *x = calloc(1, sizeof **x);
    return append(&(*x)->graph, g->copies, g->count);
}
CUresult cuGraphLaunch(CUgraphExec x, CUstream s) {
    IN_CONTEXT;
    NEED(x, INVALID_VALUE);
    return append(&pending, x->graph.copies, x->graph.count);
}
CUresult cuGraphDestroy(CUgraph g) { NEED(g, INVALID_VALUE); return free(g->copies), free(g), OK; }
CUresult cuGraphExecDestroy(CUgraphExec x) { return cuGraphDestroy((CUgraph)x); }

/* cuda-bindings asks for each function by its plain name, which cuda.h may have given a suffix. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char suffixed[128];
    snprintf(suffixed, sizeof suffixed, "%s_v2", name);
    *function = dlsym(self, suffixed) ?: dlsym(self, name);
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return OK;
}
