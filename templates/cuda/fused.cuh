// What fused kernels are written in. ROW_THREADS neighbouring threads share each of a block's ROWS rows.
constexpr int THREADS = ROWS * ROW_THREADS;

#define EACH(count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// A thread's N columns of a row, in runs of VECTOR. The row's length is a multiple of VECTOR.
template <int N, int VECTOR> struct Span {
    i64 start;
    int left;

    __device__ __forceinline__ Span(i64 first, i64 length) : start(first + threadIdx.x % ROW_THREADS * VECTOR) {
        left = length - start > N * ROW_THREADS ? N * ROW_THREADS : length < start ? 0 : int(length - start);
    }
    __device__ __forceinline__ bool has(int i) const { return i / VECTOR * VECTOR * ROW_THREADS < left; }
    __device__ __forceinline__ i64 column(int i) const { return start + (i / VECTOR * VECTOR * ROW_THREADS + i % VECTOR); }

    template <class T, class U>
    __device__ __forceinline__ void load(U (&values)[N], const T* row, bool wanted = true) const {
#pragma unroll
        for (int run = 0; run < N; run += VECTOR) {
            Pack<T, VECTOR> pack = {};
            if (wanted && has(run)) pack = load_pack<VECTOR>(row + column(run));
            U items[VECTOR];
            unpack(pack, items);
            EACH(VECTOR) values[run + i] = items[i];
        }
    }

    template <class T, class U> __device__ __forceinline__ void store(T* row, const U (&values)[N]) const {
#pragma unroll
        for (int run = 0; run < N; run += VECTOR) {
            U items[VECTOR];
            EACH(VECTOR) items[i] = values[run + i];
            if (has(run)) store_vector(row + column(run), items);
        }
    }

    // Starts bringing a later row into the L2 cache.
    template <class T> __device__ __forceinline__ void prefetch(const T* row) const {
#ifdef __CUDACC__
#pragma unroll
        for (int run = 0; run < N; run += VECTOR)
            if (has(run)) asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(row + column(run))));
#endif
    }
};

// The whole block must call it, and every thread gets the result of its own row.
template <class T, class Combine> __device__ __forceinline__ T row_reduce(T value, Combine combine) {
    if constexpr (ROW_THREADS <= 32) {
        return warp_reduce<ROW_THREADS>(value, combine);
    } else {
        constexpr int WARPS = (ROW_THREADS + 31) / 32;
        __shared__ T partial[ROWS * WARPS];
        value = warp_reduce(value, combine);
        __syncthreads();  // an earlier call may still be reading `partial`
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
        __syncthreads();
        return warp_reduce<WARPS>(partial[threadIdx.x / ROW_THREADS * WARPS + threadIdx.x % WARPS], combine);
    }
}

// The whole block must call it. The threads of its first row get the sums over all its rows.
template <class T, int N> __device__ __forceinline__ void add_rows(T (&sums)[N]) {
    if constexpr (ROWS > 1) {
        constexpr int AT_ONCE = N % 4 ? 1 : 4;
        __shared__ T shared[AT_ONCE][THREADS];
#pragma unroll
        for (int run = 0; run < N; run += AT_ONCE) {
            __syncthreads();
            EACH(AT_ONCE) shared[i][threadIdx.x] = sums[run + i];
            __syncthreads();
            if (threadIdx.x < ROW_THREADS)
                for (int other = threadIdx.x + ROW_THREADS; other < THREADS; other += ROW_THREADS)
                    EACH(AT_ONCE) sums[run + i] += shared[i][other];
        }
    }
}

template <class T> __device__ __forceinline__ T maximum(T a, T b) { return Max()(a, b); }
template <class T> __device__ __forceinline__ T minimum(T a, T b) { return Min()(a, b); }
template <class T> __device__ __forceinline__ T magnitude(T x) { return x < 0 ? -x : x; }
template <class T> __device__ __forceinline__ T divide_ints(T a, T b) { return b == 0 ? 0 : b == -1 ? T(-u64(a)) : a / b; }
__device__ __forceinline__ i64 quotient(u64 a, u64 b) { return a / b; }
__device__ __forceinline__ float sigmoidf(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
__device__ __forceinline__ double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

__device__ __forceinline__ unsigned scramble(unsigned word) {
    word = (word ^ (word >> 16)) * 0x7feb352du;
    word = (word ^ (word >> 15)) * 0x846ca68bu;
    return word ^ (word >> 16);
}

__device__ __forceinline__ float uniform(i64 seed, i64 position) {
    const unsigned word = scramble(scramble(unsigned(position ^ seed)) ^ unsigned((position >> 32) + (seed >> 32)));
    return float(word >> 8) * (1.0f / (1 << 24));
}
