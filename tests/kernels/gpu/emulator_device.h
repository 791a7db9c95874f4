// What CUDA C++ takes for granted, for g++. Included ahead of a kernel's own source by cuda_emulator.py.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // the C header compiles several times faster than <cmath>
#include <math.h>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static  // blocks run one after another

struct dim3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
constexpr int warpSize = 32;

// Defined in emulator_runtime.cpp.
extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
// Waits for the lanes in `mask`, and returns the word that each lane of the warp offered.
const unsigned long long* emulator_exchange(unsigned mask, unsigned long long word);
}

template <class To, class From> inline To emulator_bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> inline T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
    const int first = threadIdx.x % 32 / width * width;
    return emulator_bits<T>(emulator_exchange(mask, emulator_bits<unsigned long long>(value))[first + lane % width]);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int distance, int width = 32) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance, width);
}
template <class T> inline T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
    const int lane = threadIdx.x % width;
    return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, width);
}
template <class T> inline T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
    const int lane = threadIdx.x % width;
    return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}
inline unsigned emulator_lanes_offering(unsigned mask, unsigned long long offered, unsigned long long wanted) {
    const unsigned long long* words = emulator_exchange(mask, offered);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(words[lane] == wanted) << lane;
    return lanes & mask;
}
inline unsigned __match_any_sync(unsigned mask, long long key) { return emulator_lanes_offering(mask, key, key); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return emulator_lanes_offering(mask, vote, 1); }
inline void __syncwarp(unsigned mask = 0xffffffffu) { emulator_exchange(mask, 0); }

// A thread runs undisturbed from one barrier or shuffle to the next.
template <class T> inline T atomicAdd(T* to, T value) { const T old = *to; *to = old + value; return old; }
template <class T> inline T atomicMax(T* to, T value) { const T old = *to; *to = old > value ? old : value; return old; }
inline void __threadfence() {}
template <class T> inline T __ldg(const T* from) { return *from; }

inline float __uint_as_float(unsigned bits) { return emulator_bits<float>(bits); }
inline float __int_as_float(int bits) { return emulator_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator_bits<unsigned>(value); }
inline int __float_as_int(float value) { return emulator_bits<int>(value); }
inline double __longlong_as_double(long long bits) { return emulator_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return emulator_bits<long long>(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

#define __expf(x) expf(x)
#define __logf(x) logf(x)
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline double rsqrt(double x) { return 1.0 / sqrt(x); }
#undef isnan
#undef isinf
#define isnan(x) __builtin_isnan(x)
#define isinf(x) bool(__builtin_isinf(x))
template <class T> inline T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T> inline T max(T a, T b) { return a > b || b != b ? a : b; }

// The conversions that common.cuh writes in PTX.
inline unsigned round_to_bf16_pair(float low, float high) {
    const auto round = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}
inline unsigned short round_to_f16(float value) { return emulator_bits<unsigned short>(_Float16(value)); }
inline float widen_f16(unsigned short bits) { return emulator_bits<_Float16>(bits); }

// Calls a kernel on an array of argument addresses, as cuLaunchKernel does.
template <class... Parameters> struct EmulatorCall {
    EmulatorCall(Parameters... values, void (*kernel)(Parameters...)) { kernel(values...); }
};
template <class... Parameters> inline void emulator_call(void (*kernel)(Parameters...), void** addresses) {
    EmulatorCall<Parameters...>{*static_cast<Parameters*>(*addresses++)..., kernel};  // braces keep the order
}
