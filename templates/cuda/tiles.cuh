{% include "cuda/common.cuh" %}

constexpr int THREADS = {{ tiling.threads }};
constexpr int ROWS = {{ tiling.rows }};  // of one block; in a flat tensor, a row is one element
{% if tiling.columns %}
constexpr int COLUMNS = {{ tiling.columns }};
{% endif %}

// Unless it is told, the compiler allows for a pointer into shared memory.
template <class T> __device__ __forceinline__ T* global(i64 address) {
#ifdef __CUDA_ARCH__
    return (T*)__cvta_global_to_generic(address);
#else
    return (T*)address;
#endif
}

template <class... T> __device__ __forceinline__ bool aligned(const T*... pointers) {
    return ((u64)pointers | ...) % 16 == 0;
}
