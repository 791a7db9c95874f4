{% include "cuda/common.cuh" %}

constexpr int THREADS = {{ tiling.threads }};
constexpr int ROWS = {{ tiling.rows }};  // of one block; in a flat tensor, a row is one element
{% if tiling.columns %}
constexpr int COLUMNS = {{ tiling.columns }};
{% endif %}

template <class... T> __device__ __forceinline__ bool aligned(const T*... pointers) {
    return ((u64)pointers | ...) % 16 == 0;
}
