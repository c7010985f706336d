// Folds float32 tensors into histograms of the top 15 bits of each magnitude, as quantization/histogram.py does.
// tools/compile_kernels.py makes the .ptx beside this file.

#define BINS 32768
// Magnitudes from 2^-40 to 2^24 are counted in shared memory; the rare others go straight to global memory.
#define FIRST ((127 - 40) * 128)
#define WINDOW (64 * 128)

struct Tensor {
    const unsigned* values;
    unsigned long long size;
    unsigned long long* counts;  // BINS + 1 entries. The last holds the bits of the largest finite magnitude.
};

// Each tensor has `share` consecutive blocks, of which a small one uses few.
extern "C" __global__ void count(const Tensor* tensors, unsigned share) {
    const Tensor tensor = tensors[blockIdx.x / share];
    const unsigned* values = tensor.values;
    const unsigned long long size = tensor.size, block = blockIdx.x % share;
    unsigned long long* counts = tensor.counts;
    const unsigned long long blocks = min((unsigned long long)share, size / (64 * blockDim.x) + 1);
    if (block >= blocks) return;

    __shared__ unsigned window[WINDOW];
    __shared__ unsigned block_peak;
    for (int bin = threadIdx.x; bin < WINDOW; bin += blockDim.x) window[bin] = 0;
    if (threadIdx.x == 0) block_peak = 0;
    __syncthreads();

    unsigned peak = 0;
    const unsigned long long stride = blocks * blockDim.x;
    for (unsigned long long i = block * blockDim.x + threadIdx.x; i < size; i += stride) {
        const unsigned magnitude = values[i] & 0x7fffffffu;
        const unsigned bin = magnitude >> 16;
        if (magnitude < 0x7f800000u && magnitude > peak) peak = magnitude;
        if (bin - FIRST < WINDOW) atomicAdd(&window[bin - FIRST], 1u);
        else if (bin) atomicAdd(&counts[bin], 1ull);
    }
    atomicMax(&block_peak, peak);
    __syncthreads();

    for (int bin = threadIdx.x; bin < WINDOW; bin += blockDim.x)
        if (window[bin]) atomicAdd(&counts[FIRST + bin], (unsigned long long)window[bin]);
    if (threadIdx.x == 0) atomicMax(&counts[BINS], (unsigned long long)block_peak);
}
