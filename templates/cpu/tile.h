// The register-blocked product that matrix multiplication and attention are built on.
// The left operand is read one scalar at a time, in place; the right one in panels of whole vectors.
namespace ruda {

using Real = {{ real }};
using Reals = Vector<Real>;
constexpr int width = lanes<Real>, line_reals = 64 / sizeof(Real);
// A tile's sums, one row of a panel and one scalar of the left operand just fill the registers.
constexpr int tile_rows = 6, tile_vectors = vector_registers / 8, tile_columns = tile_vectors * width;
// Between the columns of a packed left operand.
constexpr int tile_pitch = 8;

template <class T> struct MatrixOf {
  const T* data;
  int64_t row_step, column_step;

  MatrixOf from(int64_t row, int64_t column) const {
    return {data ? data + row * row_step + column * column_step : nullptr, row_step, column_step};
  }
  MatrixOf transposed() const { return {data, column_step, row_step}; }
};
using Matrix = MatrixOf<Real>;

// What is multiplied. The bf16 instruction takes two neighbours along the depth in the place of one float, so
// the tiles see a matrix of such words, of half the depth.
using Factor = {{ element }};
constexpr int per_word = sizeof(Real) / sizeof(Factor);

// A matrix cut into panels of `tile_columns` columns, the last one padded with zeros.
struct Panels {
  const Real* data;
  int64_t row_step, panel_step;
};

// Pulls a block that is needed next into the cache, a line at a time, while the arithmetic goes on.
struct Lookahead {
  const Factor* run = nullptr;
  int64_t runs = 0, run_length = 0, run_step = 0, position = 0;

  Lookahead() = default;
  Lookahead(MatrixOf<Factor> block, int64_t rows, int64_t columns) : run(block.data) {
    if (rows <= 0 || columns <= 0) return;
    if (block.column_step == 1) runs = rows, run_length = columns, run_step = block.row_step;
    else if (block.row_step == 1) runs = columns, run_length = rows, run_step = block.column_step;
  }

  RUDA_INLINE void advance() {
    if (!runs) return;
    __builtin_prefetch(run + position, 0, 2);
    position += line_reals * per_word;
    if (position >= run_length) position = 0, run += run_step, --runs;
  }
};

// ---- Packing

// Lane `lane` of the lower or upper result when two vectors trade their off-diagonal blocks of `block` lanes.
constexpr int traded_lane(int lane, int block, bool upper) {
  return (lane & block ? width + lane - block : lane) + (upper ? block : 0);
}

template <int Block, bool Upper, int... Lane> RUDA_INLINE Reals trade(Reals a, Reals b) {
  if constexpr (sizeof...(Lane) < width) return trade<Block, Upper, Lane..., sizeof...(Lane)>(a, b);
#ifdef __clang__
  else return __builtin_shufflevector(a, b, traded_lane(Lane, Block, Upper)...);
#else
  else return __builtin_shuffle(a, b, decltype(a < b){traded_lane(Lane, Block, Upper)...});
#endif
}

template <int Block = width / 2> RUDA_INLINE void transpose_square(Reals* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < width; ++i) {
    if (i & Block) continue;
    Reals a = rows[i], b = rows[i + Block];
    rows[i] = trade<Block, false>(a, b);
    rows[i + Block] = trade<Block, true>(a, b);
  }
  if constexpr (Block > 1) transpose_square<Block / 2>(rows);
}

// Copies a matrix of any layout to rows that are contiguous and `to_step` apart.
__attribute__((noinline)) static void copy_matrix(
    Matrix from, int64_t rows, int64_t columns, Real* to, int64_t to_step) {
  int64_t whole_rows = 0, whole_columns = columns / width * width;
  if (from.column_step == 1) {
    whole_rows = rows;
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < whole_columns; j += width)
        store(to + i * to_step + j, load(from.data + i * from.row_step + j));
  } else if (from.row_step == 1) {
    whole_rows = rows / width * width;
    for (int64_t j = 0; j < whole_columns; j += width)
      for (int64_t i = 0; i < whole_rows; i += width) {
        Reals square[width];
#pragma GCC unroll 16
        for (int n = 0; n < width; ++n) square[n] = load(from.data + (j + n) * from.column_step + i);
        transpose_square(square);
#pragma GCC unroll 16
        for (int n = 0; n < width; ++n) store(to + (i + n) * to_step + j, square[n]);
      }
  }
  for (int64_t i = whole_columns == columns ? whole_rows : 0; i < rows; ++i)
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[i * to_step + j] = from.data[i * from.row_step + j * from.column_step];
}

template <class T> RUDA_INLINE void clear(T* values, int64_t count) { __builtin_memset(values, 0, count * sizeof(T)); }

RUDA_INLINE int64_t packed_size(int64_t rows, int64_t columns) {
  return (rows + 1) * round_up(columns, tile_columns);
}

__attribute__((noinline)) static Panels pack_panels(Matrix from, int64_t rows, int64_t columns, Real* to) {
  int64_t whole = columns / tile_columns;
  // The spare row keeps panels from lying a power of two apart, where they would share cache sets.
  int64_t panel_step = (rows + 1) * tile_columns;
  if (from.column_step == 1) {
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t panel = 0; panel < whole; ++panel)
#pragma GCC unroll 4
        for (int j = 0; j < tile_columns; j += width)
          store(to + panel * panel_step + i * tile_columns + j,
                load(from.data + i * from.row_step + panel * tile_columns + j));
  } else {
    for (int64_t panel = 0; panel < whole; ++panel)
      copy_matrix(from.from(0, panel * tile_columns), rows, tile_columns, to + panel * panel_step, tile_columns);
  }
  if (int64_t rest = columns % tile_columns) {
    clear(to + whole * panel_step, panel_step);
    copy_matrix(from.from(0, columns - rest), rows, rest, to + whole * panel_step, tile_columns);
  }
  return {to, tile_columns, panel_step};
}

// ---- Products

// Bit for bit, and from any address that a factor may have.
RUDA_INLINE Reals broadcast(const Real* word) {
  if constexpr (per_word == 1) return splat<Reals>(*word);
  uint32_t bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return bit_cast<Reals>(splat<Vector<uint32_t>>(bits));
}

RUDA_INLINE void add_product(Reals& sum, Reals a, Reals b) {
{% if element == "bf16" %}
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
{% else %}
#ifdef __FMA__
  // Given the choice of forms, g++ moves the sums of an unrolled loop between registers, and spills some.
  if constexpr (sizeof(Real) == 4) asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
{% endif %}
}

RUDA_INLINE void store_rounded(Factor* to, Reals value) {
{% if element == "bf16" %}
  asm("vcvtneps2bf16 %1, %t1\n\tvmovdqu32 %t1, %0" : "=m"(*(Factor(*)[width])to), "+v"(value));
{% else %}
  store(to, value);
{% endif %}
}

// out = left @ panel + addend, on `rows` <= Rows rows. The addend's rows are contiguous; it may be null or `out`.
// Given `rounded`, the result goes there in place of `out`.
// With a `LeftStep`, both steps are constants and the depth is a positive multiple of 4. The loop then has fewer
// instructions, which counts where another thread shares the core. A second loop beside it would make g++ spill.
template <int Rows, int Vectors, int LeftStep = 0>
__attribute__((noinline)) static void multiply_tile(
    const Matrix& left, const Real* panel, int64_t panel_step, int64_t rows, int64_t depth,
    const Real* addend, int64_t addend_step, Real* out, Factor* rounded, int64_t out_step, Lookahead& lookahead) {
  if (per_word == 1) rounded = nullptr;
  // Left rolled, this loop does not tempt the compiler to keep every address until the stores.
#pragma GCC unroll 1
  for (int64_t i = 0; i < rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < Vectors * width; j += line_reals)
      __builtin_prefetch(rounded ? (void*)(rounded + i * out_step + j) : out + i * out_step + j, 1);
  Reals sums[Rows][Vectors];
  const Real* left_rows[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    left_rows[i] = left.data + (i < Rows - 1 ? i : rows - 1) * left.row_step;
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Reals{};
  }
  const int64_t left_step = LeftStep ? LeftStep : left.column_step;
  if (LeftStep) panel_step = tile_columns;
  int64_t at = 0;
  auto add_one_product = [&]() RUDA_INLINE_LAMBDA {
    Reals right[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) right[j] = load(panel + j * width);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      Reals scalar = broadcast(left_rows[i] + at);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j)
        if constexpr (LeftStep != 0 || per_word > 1) add_product(sums[i][j], scalar, right[j]);
        else sums[i][j] += scalar * right[j];
    }
    at += left_step, panel += panel_step;
  };
  if constexpr (LeftStep != 0) {
    do {
      lookahead.advance();
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) add_one_product();
    } while (depth -= 4);
  } else {
    for (; depth > 0 && lookahead.runs; --depth) {
      if (depth % 4 == 0) lookahead.advance();
      add_one_product();
    }
    for (; depth > 0; --depth) add_one_product();
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    if (i == Rows - 1 && rows < Rows) break;
    if (addend) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] += load(addend + i * addend_step + j * width);
    }
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j)
      if (rounded) store_rounded(rounded + i * out_step + j * width, sums[i][j]);
      else store(out + i * out_step + j * width, sums[i][j]);
  }
}

// out [rows, columns] = left [rows, depth] @ right + addend, for a right operand that fits the cache.
__attribute__((noinline)) static void multiply_panels(
    Matrix left, Panels right, int64_t rows, int64_t columns, int64_t depth,
    Matrix addend, Real* out, int64_t out_step, Lookahead& lookahead, Factor* rounded = nullptr) {
  constexpr int half = tile_vectors / 2;
  static constexpr decltype(&multiply_tile<2, half>) tiles[3][2] = {
      {multiply_tile<2, half>, multiply_tile<2, tile_vectors>},
      {multiply_tile<4, half>, multiply_tile<4, tile_vectors>},
      {multiply_tile<6, half>, multiply_tile<6, tile_vectors>},
  };
  auto whole_tile = tiles[2][1];
  if (right.row_step == tile_columns && depth > 0 && depth % 4 == 0) {
    if (left.column_step == 1) whole_tile = multiply_tile<6, tile_vectors, 1>;
    if (left.column_step == tile_pitch) whole_tile = multiply_tile<6, tile_vectors, tile_pitch>;
  }
  for (int64_t i = 0; i < rows; i += tile_rows) {
    int64_t height = min<int64_t>(tile_rows, rows - i);
    Matrix strip = left.from(i, 0);
    const Real* panel = right.data;
    for (int64_t j = 0; j < columns; j += tile_columns, panel += right.panel_step) {
      int64_t breadth = min<int64_t>(tile_columns, columns - j);
      auto tile = tiles[(height - 1) / 2][breadth > half * width];
      if (tile == tiles[2][1]) tile = whole_tile;
      Matrix extra = addend.from(i, j);
      Real* corner = out + i * out_step + j;
      Factor* rounded_corner = rounded ? rounded + i * out_step + j : nullptr;
      if (breadth % (half * width) == 0) {
        tile(strip, panel, right.row_step, height, depth, extra.data, extra.row_step, corner, rounded_corner, out_step,
             lookahead);
        continue;
      }
      Real edge[tile_rows * tile_columns] = {};
      if (extra.data) copy_matrix(extra, height, breadth, edge, tile_columns);
      tile(strip, panel, right.row_step, height, depth, edge, tile_columns, edge, nullptr, tile_columns, lookahead);
      if (per_word == 1 || !rounded) copy_matrix({edge, tile_columns, 1}, height, breadth, corner, out_step);
      else
        for (int64_t row = 0; row < height; ++row)
          each_vector<Real>(0, breadth, [&](int64_t at, int count) RUDA_INLINE_LAMBDA {
            store(rounded_corner + row * out_step + at, load(edge + row * tile_columns + at), count);
          });
    }
  }
}

}  // namespace ruda
