/* The tests' host-memory double of libcuda, with what a rehearsal of the kit needs besides: the
 * stand-in's kernels, compiled for the host; memory that processes share; and a little of NVML.
 * It is no GPU, and none of its figures says anything about one.
 */
#include <cuda.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* The double queues only copies. A launch travels as a copy to nowhere, so graphs hold it too. */
static void *carry_out(void *to, const void *from, size_t size);
#define memmove carry_out
/* Its count of used bytes becomes a pointer, into a file that all the processes map. */
#define used (*shared_used)
#include "host_driver.c"
#undef memmove

static unsigned long long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

#define KERNEL static void
#define FIRST 0
#define STEP 1
#define copy copy_kernel
#include "stand_in/kernels.cu"
#undef copy

#define MOST_PARAMETERS 6
typedef void (*kernel)(wide, wide, wide, wide, wide, wide);
static struct CUfunc_st { const char *name; void *code; int parameter_count; } functions[] = {
    {"fill", fill, 4}, {"spread", spread, 6}, {"rest", rest, 1},
    {"gather", gather, 4}, {"compact", compact, 4}, {"copy", copy_kernel, 3},
};
struct launch { kernel code; wide values[MOST_PARAMETERS]; };

static void *carry_out(void *to, const void *from, size_t size) {
    if (to) return memmove(to, from, size);
    const struct launch *launch = from;
    const wide *v = launch->values;
    launch->code(v[0], v[1], v[2], v[3], v[4], v[5]);
    return NULL;
}

__attribute__((constructor)) static void share_memory(void) {
    static size_t alone;
    const char *path = getenv("REHEARSAL_MEMORY");
    int file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    shared_used = &alone;
    if (file >= 0 && !ftruncate(file, sizeof alone))
        shared_used = mmap(NULL, sizeof alone, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    return *module = (CUmodule)strdup(image), OK;
}
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT; return free(module), OK; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    char head[64];
    snprintf(head, sizeof head, " %s(", name);
    NEED(strstr((char *)module, head), NOT_FOUND);
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (!strcmp(functions[i].name, name)) return *function = &functions[i], OK;
    return CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream s, void **parameters, void **extra) {
    IN_CONTEXT;
    NEED(grid_x && block_x && block_x <= 1024 && parameters && !extra, INVALID_VALUE);
    NEED(grid_y * grid_z * block_y * block_z == 1, INVALID_VALUE);
    struct launch *launch = calloc(1, sizeof *launch); /* never freed: a graph may hold it */
    launch->code = (kernel)function->code;
    for (int i = 0; i < function->parameter_count; i++) launch->values[i] = *(wide *)parameters[i];
    return append(s && s->graph ? s->graph : &pending, &(struct copy){NULL, launch, 0}, 1);
}
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status) {
    IN_CONTEXT;
    *status = s && s->graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return OK;
}

/* Loaded as libnvidia-ml.so.1 too. Of the processes, it lists only the caller. */
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.0"), 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) { return *handle = &primary, 0; }
int nvmlDeviceGetMemoryInfo(void *handle, wide *total_free_used) {
    memcpy(total_free_used, (wide[]){TOTAL, TOTAL - used, used}, 3 * sizeof(wide));
    return 0;
}
struct process { unsigned pid; wide used_bytes; };
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *first) {
    LOCKED;
    *count = 1;
    if (!first) return 7; /* the list is too short */
    *first = (struct process){getpid()};
    for (struct block *b = blocks; b; b = b->next) first->used_bytes += b->pinned ? 0 : b->size;
    return 0;
}
