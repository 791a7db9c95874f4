// The operations of fused kernels, each on a scalar or on `width` lanes of any type.
namespace ruda::fused {

constexpr int width = lanes<float>;
template <class T> using Lanes = Vector<T, width>;
using Truth = int32_t;  // 0 or -1, as vector comparisons give

template <class A, class = void> constexpr bool is_scalar = true;
template <class A> constexpr bool is_scalar<A, decltype(void(A{}[0]))> = false;
template <class T> RUDA_INLINE Lanes<T> wide(T x) { return splat<Lanes<T>>(x); }

template <class To, class A> RUDA_INLINE auto convert(A x) {
  if constexpr (is_scalar<A>) return To(x);
  else return __builtin_convertvector(x, Lanes<To>);
}

template <class A, class Function> RUDA_INLINE A by_lane(A x, A y, Function function) {
  if constexpr (is_scalar<A>) return function(x, y);
  else {
#pragma GCC unroll 16
    for (int lane = 0; lane < width; ++lane) x[lane] = function(x[lane], y[lane]);
    return x;
  }
}

// Compilers take a comparison of more than one register apart lane by lane, so it is done in halves.
template <class A, class Test> RUDA_INLINE auto compare(A a, A b, Test test) {
  if constexpr (is_scalar<A>) return -Truth(test(a, b));
  else if constexpr (sizeof(A) == vector_bytes) return Lanes<Truth>(test(a, b));
  else {
    struct Halves { Vector<decltype(+a[0])> low, high; };
    struct Answers { Vector<int64_t> low, high; };
    Halves x = bit_cast<Halves>(a), y = bit_cast<Halves>(b);
    Answers answers{Vector<int64_t>(test(x.low, y.low)), Vector<int64_t>(test(x.high, y.high))};
    return convert<Truth>(bit_cast<Lanes<int64_t>>(answers));
  }
}
template <class A> RUDA_INLINE auto lt(A a, A b) { return compare(a, b, [](auto x, auto y) { return x < y; }); }
template <class A> RUDA_INLINE auto le(A a, A b) { return compare(a, b, [](auto x, auto y) { return x <= y; }); }
template <class A> RUDA_INLINE auto eq(A a, A b) { return compare(a, b, [](auto x, auto y) { return x == y; }); }
template <class A> RUDA_INLINE auto ne(A a, A b) { return compare(a, b, [](auto x, auto y) { return x != y; }); }

template <class M, class A> RUDA_INLINE A where(M truth, A a, A b) {
  if constexpr (is_scalar<A>) return truth ? a : b;
  else if constexpr (sizeof(A) == vector_bytes) return truth < 0 ? a : b;
  else {
    using Words = Lanes<int64_t>;
    Words bits = convert<int64_t>(truth);
    return bit_cast<A>((bit_cast<Words>(a) & bits) | (bit_cast<Words>(b) & ~bits));
  }
}

// These keep a NaN, as torch does.
template <class A> RUDA_INLINE A maximum(A a, A b) { return where(lt(b, a) | ne(a, a), a, b); }
template <class A> RUDA_INLINE A minimum(A a, A b) { return where(lt(a, b) | ne(a, a), a, b); }
RUDA_INLINE vfloat maximum(vfloat a, vfloat b) { return b != b ? b : max(b, a); }
RUDA_INLINE vfloat minimum(vfloat a, vfloat b) { return b != b ? b : min(b, a); }
template <class A> RUDA_INLINE A add(A a, A b) { return a + b; }
template <class A> RUDA_INLINE A abs(A x) { return where(le(x, A{}), A{} - x, x); }
RUDA_INLINE vfloat abs(vfloat x) { return magnitude(x); }

template <class A> RUDA_INLINE A quotient(A a, A b) {
  return by_lane(a, b, [](int64_t x, int64_t y) { return int64_t(uint64_t(x) / uint64_t(y)); });
}
template <class A> RUDA_INLINE A divide_ints(A a, A b) {
  return by_lane(a, b, [](auto x, auto y) { return y == 0 ? 0 : y == -1 ? decltype(x)(-uint64_t(x)) : x / y; });
}

#define RUDA_FROM_LIBM(name, ...)                                                       \
  template <class A> RUDA_INLINE A name(A a, A b = A{}) {                               \
    return by_lane(a, b, [](auto x, auto y) {                                           \
      if constexpr (sizeof x == 4) return __builtin_##name##f(__VA_ARGS__);             \
      else return __builtin_##name(__VA_ARGS__);                                        \
    });                                                                                 \
  }
RUDA_FROM_LIBM(sin, x) RUDA_FROM_LIBM(cos, x) RUDA_FROM_LIBM(pow, x, y) RUDA_FROM_LIBM(sqrt, x) RUDA_FROM_LIBM(floor, x)
template <class A> RUDA_INLINE A rsqrt(A x) { return 1 / sqrt(x); }

#define RUDA_FROM_VECTOR_H(name)                                                        \
  template <class A> RUDA_INLINE A name(A a) {                                          \
    if constexpr (sizeof(A) <= vector_bytes) return ruda::name(a);                      \
    else return by_lane(a, a, [](double x, double) { return ruda::name(x); });          \
  }
RUDA_FROM_VECTOR_H(exp) RUDA_FROM_VECTOR_H(log) RUDA_FROM_VECTOR_H(tanh) RUDA_FROM_VECTOR_H(erf) RUDA_FROM_VECTOR_H(sigmoid)

// The value after a trip through memory of type T.
template <class T, class A> RUDA_INLINE A rounded(A x) {
  if constexpr (same<T, bf16>) return from_bf16_bits<A>(to_bf16_bits(x));
  else if constexpr (same<T, f16>) return from_f16_bits<A>(to_f16_bits(x));
  else return convert<int32_t>(convert<T>(x));
}

template <class A> RUDA_INLINE auto uniform(A seed, A position) {
  auto high = [](A x) RUDA_INLINE_LAMBDA {
    if constexpr (is_scalar<A>) return uint32_t(x >> 32);
    else return convert<uint32_t>(convert<uint64_t>(x) >> 32);
  };
  auto word = scramble(scramble(convert<uint32_t>(position ^ seed)) ^ (high(position) + high(seed)));
  return convert<float>(convert<int32_t>(word >> 8)) * 0x1p-24f;
}

// ---- Memory. `count` lanes are real; the others read as 0 and are not written.

enum class boolean : uint8_t {};

RUDA_INLINE Truth read(const boolean* from) { return -Truth(uint8_t(*from) != 0); }
template <class T> RUDA_INLINE auto read(const T* from) { return +widen(*from); }
template <class T> using Held = decltype(read((const T*)nullptr));

template <class T> RUDA_INLINE Lanes<Held<T>> read(const T* from, int count) {
  if constexpr (same<Held<T>, float>) return load(from, count);
  else if constexpr (same<T, boolean>) return read((const uint8_t*)from, count) != 0;
  else {
    Lanes<T> stored{};
    __builtin_memcpy(&stored, from, count * sizeof(T));
    return __builtin_convertvector(stored, Lanes<Held<T>>);
  }
}

template <class T> RUDA_INLINE auto gather(const T* from, Lanes<int64_t> offsets, Lanes<Truth> wanted, int count) {
  Lanes<Held<T>> values{};
#pragma GCC unroll 16
  for (int lane = 0; lane < width; ++lane)
    if (lane < count && wanted[lane]) values[lane] = read(from + offsets[lane]);
  return values;
}

template <class T> RUDA_INLINE auto read_strided(const T* from, int64_t stride, int count) {
  Lanes<Held<T>> values{};
#pragma GCC unroll 16
  for (int lane = 0; lane < width; ++lane)
    if (lane < count) values[lane] = read(from + lane * stride);
  return values;
}

template <class T, class A> RUDA_INLINE void write(T* to, A value) {
  if constexpr (same<T, boolean>) *to = boolean(value & 1);
  else *to = narrow<T>(value);
}

template <class T, class A> RUDA_INLINE void write(T* to, A values, int count) {
  if constexpr (same<Held<T>, float>) store(to, convert<float>(values), count);
  else if constexpr (same<T, boolean>) write((uint8_t*)to, values & 1, count);
  else {
    Lanes<T> stored = __builtin_convertvector(values, Lanes<T>);
    __builtin_memcpy(to, &stored, count * sizeof(T));
  }
}

RUDA_INLINE Lanes<int64_t> counting_from(int64_t first) { return convert<int64_t>(lane_numbers<int32_t>()) + first; }

// `values` in the first `count` lanes, and `rest` in the others.
template <class A> RUDA_INLINE A first_lanes(int count, A values, A rest) {
  return count == width ? values : where(lane_numbers<int32_t>() < count, values, rest);
}

template <class A, class Combine> RUDA_INLINE auto across_lanes(A values, Combine combine) {
  if constexpr (same<A, vfloat>) return fold_lanes(values, combine);
  else {
    auto total = values[0];
    for (int lane = 1; lane < width; ++lane) total = combine(total, values[lane]);
    return total;
  }
}
template <class A> RUDA_INLINE auto add_lanes(A values) { return across_lanes(values, [](auto a, auto b) { return a + b; }); }
template <class A> RUDA_INLINE auto maximum_lanes(A values) {
  return across_lanes(values, [](auto a, auto b) { return (a > b) | (a != a) ? a : b; });
}
template <class A> RUDA_INLINE auto minimum_lanes(A values) {
  return across_lanes(values, [](auto a, auto b) { return (a < b) | (a != a) ? a : b; });
}

}  // namespace ruda::fused
