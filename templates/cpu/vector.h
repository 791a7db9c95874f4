// Vectors, number formats, elementary functions and threads, from compiler builtins alone:
// <immintrin.h> or <cmath> would take longer to parse than most kernels take to build.
#ifndef RUDA_VECTOR_H
#define RUDA_VECTOR_H
#include <stdint.h>

#define RUDA_INLINE inline __attribute__((always_inline))
#define RUDA_INLINE_LAMBDA __attribute__((always_inline))
#define RUDA_EXPORT extern "C" __attribute__((visibility("default")))

#ifdef _OPENMP
extern "C" int omp_get_thread_num() noexcept;
extern "C" int omp_get_num_threads() noexcept;
#endif

namespace ruda {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(__AVX__)
constexpr int vector_bytes = 32, vector_registers = 16;
#elif defined(__aarch64__)
constexpr int vector_bytes = 16, vector_registers = 32;
#else
constexpr int vector_bytes = 16, vector_registers = 16;
#endif

template <class T> constexpr int lanes = vector_bytes / sizeof(T);
template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = lanes<T>> using Vector = typename VectorOf<T, N>::type;
using vfloat = Vector<float>;
using vdouble = Vector<double>;

constexpr float infinity = __builtin_inff(), not_a_number = __builtin_nanf("");

template <class To, class From> RUDA_INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }
// A scalar as a vector or as a scalar. Subtracting, unlike adding, keeps the sign of -0.
template <class V, class T> RUDA_INLINE V splat(T x) { return x - V{}; }
// These return `b` if either is NaN.
template <class V> RUDA_INLINE V min(V a, V b) { return a < b ? a : b; }
template <class V> RUDA_INLINE V max(V a, V b) { return a > b ? a : b; }
RUDA_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
RUDA_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The integers that have the shape of a float or of a vector of floats.
template <class F> struct Words { using Unsigned = Vector<uint32_t>; using Signed = Vector<int32_t>; };
template <> struct Words<float> { using Unsigned = uint32_t; using Signed = int32_t; };
template <class F> using Bits = typename Words<F>::Unsigned;
template <class F> using Integer = typename Words<F>::Signed;

// ---- Number formats. Enumerations, unlike structs, do not stop a loop from vectorising.

enum class bf16 : uint16_t {};
enum class f16 : uint16_t {};

template <class F> RUDA_INLINE F from_bf16_bits(Bits<F> bits) { return bit_cast<F>(bits << 16); }

template <class F> RUDA_INLINE Bits<F> to_bf16_bits(F x) {
  Bits<F> bits = bit_cast<Bits<F>>(x);
  return x != x ? splat<Bits<F>>(0x7fc0u) : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

template <class F> RUDA_INLINE F from_f16_bits(Bits<F> bits) {
  Bits<F> size = (bits & 0x7fffu) << 13;
  // Scaling moves the exponent's bias, and normalises denormals.
  Bits<F> finite = bit_cast<Bits<F>>(bit_cast<F>(size) * 0x1p112f);
  return bit_cast<F>((size >= 0x0f800000u ? size | 0x7f800000u : finite) | ((bits & 0x8000u) << 16));
}

template <class F> RUDA_INLINE Bits<F> to_f16_bits(F x) {
  Bits<F> bits = bit_cast<Bits<F>>(x), size = bits & 0x7fffffffu;
  // Floats near 0.5 are spaced like half-precision denormals, so the addition does the rounding.
  Bits<F> denormal = bit_cast<Bits<F>>(bit_cast<F>(size) + 0.5f) - 0x3f000000u;
  Bits<F> normal = min((size - 0x38000000u + 0xfffu + ((size >> 13) & 1u)) >> 13, splat<Bits<F>>(0x7c00u));
  Bits<F> result = size < 0x38800000u ? denormal : normal;
  return (size > 0x7f800000u ? splat<Bits<F>>(0x7e00u) : result) | ((bits >> 16) & 0x8000u);
}

// `widen` gives the type that arithmetic is done in; `narrow<T>` rounds to nearest even.
RUDA_INLINE float widen(bf16 x) { return from_bf16_bits<float>(uint16_t(x)); }
RUDA_INLINE float widen(f16 x) { return from_f16_bits<float>(uint16_t(x)); }
template <class T> RUDA_INLINE T widen(T x) { return x; }
template <class T> using Work = decltype(widen(T{}));

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T, class From> RUDA_INLINE T narrow(From x) {
  if constexpr (same<T, bf16>) return bf16(to_bf16_bits(float(x)));
  else if constexpr (same<T, f16>) return f16(to_f16_bits(float(x)));
  else return T(x);
}

// ---- Memory. No address needs to be aligned; 16-bit floats are widened and narrowed on the way.

// Each in the low bits of a word.
template <int Count> RUDA_INLINE Vector<uint32_t, Count> load_halves(const void* from) {
  Vector<uint16_t, Count> halves;
  __builtin_memcpy(&halves, from, sizeof halves);
#ifdef __AVX2__
  // g++ 12 would widen each half of the vector apart, and join them.
  Vector<uint32_t, Count> words;
  asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(halves));
  return words;
#else
  return __builtin_convertvector(halves, Vector<uint32_t, Count>);
#endif
}

template <class T> RUDA_INLINE Vector<Work<T>> load(const T* from) {
  if constexpr (same<T, Work<T>>) {
    Vector<T> value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  } else {
    Bits<vfloat> bits = load_halves<lanes<float>>(from);
    return same<T, bf16> ? from_bf16_bits<vfloat>(bits) : from_f16_bits<vfloat>(bits);
  }
}

template <class T> RUDA_INLINE void store(T* to, Vector<Work<T>> value) {
  if constexpr (same<T, Work<T>>) {
    __builtin_memcpy(to, &value, sizeof value);
  } else {
    using Halves = Vector<uint16_t, lanes<float>>;
    Halves halves = __builtin_convertvector(same<T, bf16> ? to_bf16_bits(value) : to_f16_bits(value), Halves);
    __builtin_memcpy(to, &halves, sizeof halves);
  }
}

// 0, 1, 2, ...
template <class T> RUDA_INLINE Vector<T> lane_numbers() {
  static constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

// The first `count` elements, 0 to a whole vector. The other lanes are 0 and their memory is not touched.
template <class T> RUDA_INLINE Vector<Work<T>> load(const T* from, int count) {
  if (count == lanes<Work<T>>) return load(from);
#if defined(__AVX512F__)
  if constexpr (same<T, float>) return __builtin_ia32_loadups512_mask(from, vfloat{}, (1u << count) - 1);
#elif defined(__AVX__)
  if constexpr (same<T, float>)
    return __builtin_ia32_maskloadps256((const vfloat*)from, lane_numbers<int32_t>() < count);
#endif
  T padded[lanes<Work<T>>] = {};
  __builtin_memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T> RUDA_INLINE Vector<Work<T>> load(const T* from, int count, Work<T> fill) {
  if (count == lanes<Work<T>>) return load(from);
  return lane_numbers<Work<T>>() < Work<T>(count) ? load(from, count) : splat<Vector<Work<T>>>(fill);
}

template <class T> RUDA_INLINE void store(T* to, Vector<Work<T>> value, int count) {
  if (count == lanes<Work<T>>) return store(to, value);
#if defined(__AVX512F__)
  if constexpr (same<T, float>) return __builtin_ia32_storeups512_mask(to, value, (1u << count) - 1);
#endif
  T padded[lanes<Work<T>>];
  store(padded, value);
  __builtin_memcpy(to, padded, count * sizeof(T));
}

// Calls body(start, count) on the vectors of [begin, end). `count` is a constant for all but the last.
template <class T, class Body> RUDA_INLINE void each_vector(int64_t begin, int64_t end, const Body& body) {
  for (; begin + lanes<T> <= end; begin += lanes<T>) body(begin, lanes<T>);
  if (begin < end) body(begin, int(end - begin));
}

// ---- Reductions across the lanes of a vector.

template <class V, class Combine> RUDA_INLINE auto fold_lanes(V value, Combine combine) {
  constexpr int count = sizeof value / sizeof value[0];
  if constexpr (count == 2) {
    return combine(+value[0], +value[1]);
  } else {
    Vector<decltype(+value[0]), count / 2> halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class V> RUDA_INLINE auto horizontal_sum(V value) {
  return fold_lanes(value, [](auto a, auto b) { return a + b; });
}

// NaN if any lane is.
template <class V> RUDA_INLINE auto horizontal_max(V value) {
  return fold_lanes(value, [](auto a, auto b) { return a != a ? a : max(a, b); });
}

// ---- Elementary functions, within about 2 ulp. F is float or vfloat. They have no branches, so a loop
// over the scalar forms vectorises. Coefficients are weighted minimax fits on the stated ranges.

template <class F> RUDA_INLINE F polynomial(F, float last) { return splat<F>(last); }
template <class F, class... Rest> RUDA_INLINE F polynomial(F x, float first, Rest... rest) {
  return polynomial(x, rest...) * x + first;
}

template <class F> RUDA_INLINE F magnitude(F x) { return bit_cast<F>(bit_cast<Bits<F>>(x) & 0x7fffffffu); }
template <class F> RUDA_INLINE F with_sign_of(F size, F sign) {
  return bit_cast<F>(bit_cast<Bits<F>>(size) | (bit_cast<Bits<F>>(sign) & 0x80000000u));
}

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float rounder = 0x1.8p23f;
// ln 2 in two parts; the first is short enough that its product with an exponent is exact.
constexpr float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f, log2_e = 0x1.715476p0f;

// exp(x - n ln 2), for the integer n nearest to x / ln 2.
template <class F> RUDA_INLINE F exp_of_remainder(F x, F n) {
  F r = (x - n * ln2_high) - n * ln2_low;
  return polynomial(r, 1.0f, 1.0f, 0.5f, 0.166665182f, 0.041666206f, 0.00836890843f, 0.00139505195f);
}

template <class F> RUDA_INLINE F exp(F x) {
  F bounded = min(splat<F>(89.0f), max(splat<F>(-104.0f), x));
  F shifted = bounded * log2_e + rounder;
  Integer<F> n = bit_cast<Integer<F>>(bit_cast<Bits<F>>(shifted) - 0x4b400000u), half = n >> 1;
  // Two factors reach the denormals and infinity, which one power of two cannot.
  F first = bit_cast<F>((bit_cast<Bits<F>>(half) + 127u) << 23);
  F second = bit_cast<F>((bit_cast<Bits<F>>(n - half) + 127u) << 23);
  return exp_of_remainder(bounded, shifted - rounder) * first * second;
}

// exp(x) for x up to about 0. Terms too small to count in a softmax become 0, because their denormal
// products would slow the next kernel down.
template <class F> RUDA_INLINE F softmax_exp(F x) {
  F shifted = x * log2_e + rounder;
  F power = bit_cast<F>((bit_cast<Bits<F>>(shifted) + 127u) << 23);
  return x < -60.0f ? F{} : exp_of_remainder(x, shifted - rounder) * power;
}

template <class F> RUDA_INLINE F log(F x) {
  F normal = x < 0x1p-126f ? x * 0x1p23f : x;
  // x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
  Bits<F> moved = bit_cast<Bits<F>>(normal) + (0x3f800000u - 0x3f3504f3u);
  F n = bit_cast<F>((moved >> 23) | 0x4b400000u) - (rounder + 127.0f);
  n = x < 0x1p-126f ? n - 23.0f : n;
  F f = bit_cast<F>((moved & 0x007fffffu) + 0x3f3504f3u) - 1.0f;
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
  F s = f / (f + 2.0f), z = s * s;
  F series = z * polynomial(z, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  F result = n * ln2_high + (f - (s * (f - series) - n * ln2_low));
  result = x < infinity ? result : x;
  result = x == 0.0f ? splat<F>(-infinity) : result;
  return x < 0.0f ? splat<F>(not_a_number) : result;
}

template <class F> RUDA_INLINE F tanh(F x) {
  F size = magnitude(x), z = size * size;
  F small = size + size * z * polynomial(z, -0.333332837f, 0.133314908f, -0.0537434928f, 0.0206505693f, -0.0057170256f);
  F large = 1.0f - 2.0f / (exp(size + size) + 1.0f);
  return with_sign_of(size < 0.625f ? small : large, x);
}

template <class F> RUDA_INLINE F erf(F x) {
  F size = magnitude(x), beyond_one = min(splat<F>(4.0f), size) - 1.0f;
  F small = size + size * polynomial(size * size,
      0.128379166f, -0.37612626f, 0.112836003f, -0.0268544443f, 0.00518953521f, -0.000802083989f, 7.88911493e-05f);
  F large = 1.0f - exp(polynomial(beyond_one,
      -1.84960556f, -2.63896751f, -0.84310776f, -0.0415598787f, 0.0100375656f, -0.00200135098f, 0.00028356543f, -2.0433974e-05f));
  return with_sign_of(size < 1.0f ? small : large, x);
}

template <class F> RUDA_INLINE F sigmoid(F x) {
  F decay = exp(-magnitude(x));
  return (x < 0.0f ? decay : splat<F>(1.0f)) / (decay + 1.0f);
}

// Double precision serves as a reference, so it goes to the C library.
RUDA_INLINE double exp(double x) { return __builtin_exp(x); }
RUDA_INLINE double log(double x) { return __builtin_log(x); }
RUDA_INLINE double tanh(double x) { return __builtin_tanh(x); }
RUDA_INLINE double erf(double x) { return __builtin_erf(x); }
RUDA_INLINE double sigmoid(double x) { return (x < 0 ? exp(x) : 1.0) / (exp(-__builtin_fabs(x)) + 1.0); }
RUDA_INLINE double sqrt(double x) { return __builtin_sqrt(x); }
RUDA_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }

template <class Function> RUDA_INLINE vdouble each_lane(vdouble x, Function function) {
  for (int lane = 0; lane < lanes<double>; ++lane) x[lane] = function(x[lane]);
  return x;
}
RUDA_INLINE vdouble exp(vdouble x) { return each_lane(x, [](double v) { return exp(v); }); }
RUDA_INLINE vdouble softmax_exp(vdouble x) { return exp(x); }
RUDA_INLINE vdouble log(vdouble x) { return each_lane(x, [](double v) { return log(v); }); }
RUDA_INLINE vdouble tanh(vdouble x) { return each_lane(x, [](double v) { return tanh(v); }); }
RUDA_INLINE vdouble erf(vdouble x) { return each_lane(x, [](double v) { return erf(v); }); }
RUDA_INLINE vdouble sigmoid(vdouble x) { return each_lane(x, [](double v) { return sigmoid(v); }); }

// The round of the hash behind all random numbers, on 32-bit words.
template <class A> RUDA_INLINE A scramble(A word) {
  word = (word ^ (word >> 16)) * 0x7feb352du;
  word = (word ^ (word >> 15)) * 0x846ca68bu;
  return word ^ (word >> 16);
}

// ---- Threads. `threads` comes from torch.get_num_threads().

// Below this many simple operations, waking a thread costs more than it saves.
constexpr int64_t work_per_thread = 32768;

// How many threads to give `count` items of `cost` simple operations each.
RUDA_INLINE int64_t useful_threads(int64_t threads, int64_t count, int64_t cost) {
  return max<int64_t>(min(min(threads, count), count * cost / work_per_thread), 1);
}

// Calls body(part) once for each part in [0, parts), each on a thread of its own if there are enough.
template <class Body> inline void parallel_parts(int64_t parts, const Body& body) {
  // One copy of the body serves both paths, which halves the time to build it.
  auto run = [&](int64_t first, int64_t step) __attribute__((noinline)) {
    for (int64_t part = first; part < parts; part += step) body(part);
  };
#ifdef _OPENMP
  if (parts > 1) {
#pragma omp parallel num_threads(parts)
    run(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  run(0, 1);
}

// Calls body(begin, end) on contiguous ranges that cover [0, count). The split depends only on the arguments.
template <class Body> inline void parallel_for(int64_t threads, int64_t count, int64_t cost, const Body& body) {
  int64_t parts = useful_threads(threads, count, cost);
  parallel_parts(parts, [&](int64_t part) { body(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace ruda
#endif
