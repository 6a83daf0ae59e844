// The stand-in's kernels. All arithmetic is on unsigned integers, so a client can tell each answer
// exactly. A run passes through its activation block, and rests in between: if two runs share a
// block, or a graph replays with a stale address, an answer comes out wrong.
//
// Every parameter is 64 bits wide, which lets one launcher serve them all. Without __CUDACC__ this
// is C, and the rehearsal's driver runs it on the host.

typedef unsigned long long wide;

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define FIRST ((wide)blockIdx.x * blockDim.x + threadIdx.x)
#define STEP ((wide)gridDim.x * blockDim.x)

static __device__ wide now_ns() {
    wide time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#endif

#define EACH(index, count) for (wide index = FIRST; index < (count); index += STEP)

// Only every `stride`th weight is used, so that the used ones span the whole block.
KERNEL fill(unsigned *weights, wide stride, wide width, wide seed) {
    EACH(i, width) weights[i * stride] = (unsigned)(seed * 7919 + i * i + 1);
}

KERNEL spread(unsigned *hidden, const unsigned *x, wide count, const unsigned *weights, wide stride,
              wide width) {
    EACH(i, count * width) hidden[i] = x[i % count] * weights[i / count * stride];
}

KERNEL rest(wide duration_ns) {
    EACH(i, 1) for (wide start = now_ns(); now_ns() - start < duration_ns;) {}
}

KERNEL gather(unsigned *y, const unsigned *hidden, wide count, wide width) {
    EACH(i, count) {
        unsigned sum = 0;
        for (wide h = 0; h < width; h++) sum += hidden[h * count + i];
        y[i] = sum;
    }
}

// Moves the values whose x is above 1 to the front, in order, and counts them.
KERNEL compact(unsigned *values, const unsigned *x, wide count, unsigned *kept) {
    EACH(i, 1) {
        unsigned next = 0;
        for (wide from = 0; from < count; from++)
            if (x[from] > 1) values[next++] = values[from];
        *kept = next;
    }
}

KERNEL copy(unsigned *to, const unsigned *from, wide count) { EACH(i, count) to[i] = from[i]; }
