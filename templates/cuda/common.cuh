// Shared by every CUDA kernel. It needs no header, so NVRTC builds it with no toolkit installed.
typedef long long i64;
typedef unsigned long long u64;

constexpr unsigned ALL_LANES = 0xffffffffu;

#ifdef __CUDACC__
// Rounds to nearest even; `low` lands in the low half of the word.
__device__ __forceinline__ unsigned round_to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ __forceinline__ unsigned short round_to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ __forceinline__ float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// The compiler may split a plain assignment of a uint4 into four stores.
__device__ __forceinline__ void store_word(uint4* to, uint4 word) {
    asm volatile("st.global.v4.b32 [%0], {% raw %}{%1, %2, %3, %4}{% endraw %};"
                 :: "l"(__cvta_generic_to_global(to)), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
                 : "memory");
}
#endif

template <class Word> __device__ __forceinline__ void store_word(Word* to, Word word) { *to = word; }

// Storage types: they convert to and from float, in which all arithmetic is done.
struct bf16 {
    unsigned short bits;
    bf16() = default;
    __device__ explicit bf16(float value) : bits((unsigned short)round_to_bf16_pair(value, 0.0f)) {}
    __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

struct f16 {
    unsigned short bits;
    f16() = default;
    __device__ explicit f16(float value) : bits(round_to_f16(value)) {}
    __device__ operator float() const { return widen_f16(bits); }
};

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }
__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fc00000u); }

// The type that moves this many bytes in one instruction.
template <int BYTES> struct Access { typedef uint4 type; };
template <> struct Access<8> { typedef uint2 type; };
template <> struct Access<4> { typedef unsigned type; };
template <> struct Access<2> { typedef unsigned short type; };
template <> struct Access<1> { typedef unsigned char type; };

// N consecutive elements of global memory, N a power of two, at a multiple of their size or of 16.
template <class T, int N> union Pack {
    typedef typename Access<sizeof(T) * N>::type Word;
    static constexpr int WORDS = sizeof(T) * N / sizeof(Word);
    Word words[WORDS];
    T items[N];
    unsigned pairs[(sizeof(T) * N + 3) / 4];
};

template <int N, class T> __device__ __forceinline__ Pack<T, N> load_pack(const T* from) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < Pack<T, N>::WORDS; ++i) pack.words[i] = ((const typename Pack<T, N>::Word*)from)[i];
    return pack;
}

template <int N, class T> __device__ __forceinline__ void store_pack(T* to, const Pack<T, N>& pack) {
#pragma unroll
    for (int i = 0; i < Pack<T, N>::WORDS; ++i) store_word((typename Pack<T, N>::Word*)to + i, pack.words[i]);
}

template <int N, class T, class U>
__device__ __forceinline__ void unpack(const Pack<T, N>& pack, U (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = U(pack.items[i]);
}

template <int N> __device__ __forceinline__ void unpack(const Pack<bf16, N>& pack, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if (N == 1) values[i] = pack.items[i];
        else values[i] = __uint_as_float(i % 2 ? pack.pairs[i / 2] & 0xffff0000u : pack.pairs[i / 2] << 16);
    }
}

// Reads N consecutive elements in accesses of up to 128 bits, and converts them.
template <int N, class T, class U> __device__ __forceinline__ void load_vector(const T* from, U (&values)[N]) {
    unpack(load_pack<N>(from), values);
}

template <int N, class T, class U> __device__ __forceinline__ void store_vector(T* to, const U (&values)[N]) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.items[i] = T(values[i]);
    store_pack(to, pack);
}

template <int N> __device__ __forceinline__ void store_vector(bf16* to, const float (&values)[N]) {
    Pack<bf16, N> pack;
#pragma unroll
    for (int i = 0; i < N; i += 2) pack.pairs[i / 2] = round_to_bf16_pair(values[i], values[(i + 1) % N]);
    store_pack(to, pack);
}

struct Sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

// Max and Min keep a NaN, as torch does.
struct Max {
    template <class T> __device__ T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};

struct Min {
    template <class T> __device__ T operator()(T a, T b) const { return a < b || a != a ? a : b; }
};

// Combines each run of LANES lanes. The whole warp must call it, and every lane gets its run's result.
template <int LANES = 32, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// The whole block of THREADS, a power of two from 32 up, must call it, and every thread gets the result.
template <int THREADS, class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
    constexpr int WARPS = THREADS / 32;
    __shared__ T partial[WARPS];
    value = warp_reduce(value, combine);
    if (WARPS == 1) return value;
    __syncthreads();  // an earlier call may still be reading `partial`
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce<WARPS>(partial[threadIdx.x % WARPS], combine);
}
