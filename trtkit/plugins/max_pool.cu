// Max and average pooling of NCHW tensors, one thread for each output. Padding is left out of both.

struct Half {  // NVRTC has no cuda_fp16.h
    unsigned short bits;
};

__device__ float load(float value) { return value; }
__device__ float load(signed char value) { return value; }
__device__ float load(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

__device__ void store(float* target, float value) { *target = value; }
__device__ void store(signed char* target, float value) { *target = fminf(fmaxf(rintf(value), -128.0f), 127.0f); }
__device__ void store(Half* target, float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    target->bits = bits;
}

// `gain` takes INT8 values from the input's scale to the output's.
#define POOL(NAME, T)                                                                                               \
    extern "C" __global__ void NAME(const T* x, T* y, long long count, int height, int width, int out_height,       \
                                    int out_width, int kernel_h, int kernel_w, int stride_h, int stride_w,          \
                                    int pad_top, int pad_left, int average, float gain) {                           \
        long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;                                         \
        if (index >= count) return;                                                                                 \
        const T* plane = x + index / out_width / out_height * height * width;                                       \
        int top = (int)(index / out_width % out_height) * stride_h - pad_top;                                       \
        int left = (int)(index % out_width) * stride_w - pad_left;                                                  \
        int bottom = min(top + kernel_h, height), right = min(left + kernel_w, width);                              \
        top = max(top, 0), left = max(left, 0);                                                                     \
        float result = average ? 0.0f : load(plane[(long long)top * width + left]);                                 \
        for (int row = top; row < bottom; ++row)                                                                    \
            _Pragma("unroll 1") /* windows are narrow */                                                            \
            for (int column = left; column < right; ++column) {                                                     \
                float value = load(plane[(long long)row * width + column]);                                         \
                result = average ? result + value : fmaxf(result, value);                                           \
            }                                                                                                       \
        if (average) result /= (bottom - top) * (right - left);                                                     \
        store(y + index, result * gain);                                                                            \
    }

POOL(pool_float32, float)
POOL(pool_float16, Half)
POOL(pool_int8, signed char)
