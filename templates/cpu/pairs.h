// Packs bf16 into the words that the tiles multiply: two neighbours along the depth, the first in the low half.
namespace ruda {

// `Count` words, from neighbours at `first` and those `step` after them.
template <int Count> RUDA_INLINE void interleave(const bf16* first, int64_t step, Real* to) {
  auto words = load_halves<Count>(first) | load_halves<Count>(first + step) << 16;
  __builtin_memcpy(to, &words, sizeof words);
}

// One line along the depth. An odd last factor is paired with 0.
RUDA_INLINE void pair_up(const bf16* from, int64_t step, int64_t depth, Real* to, int64_t to_step) {
  for (int64_t k = 0; k < depth; k += 2, to += to_step) {
    uint32_t word = uint32_t(from[k * step]) | (k + 1 < depth ? uint32_t(from[(k + 1) * step]) << 16 : 0);
    __builtin_memcpy(to, &word, sizeof word);
  }
}

__attribute__((noinline)) static Panels pack_panels(MatrixOf<bf16> from, int64_t rows, int64_t columns, Real* to) {
  int64_t words = ceil_div(rows, 2), panel_step = (words + 1) * tile_columns;
  if (from.row_step == 1 && from.column_step % 2 == 0 && rows % 2 == 0)
    return pack_panels(Matrix{(const Real*)from.data, 1, from.column_step / 2}, words, columns, to);
  auto place = [&](int64_t k, int64_t j) { return to + j / tile_columns * panel_step + k * tile_columns + j % tile_columns; };
  if (columns % tile_columns) clear(place(0, columns / tile_columns * tile_columns), panel_step);
  int64_t whole_columns = from.column_step == 1 ? columns / width * width : 0;
  for (int64_t k = 0; k < rows / 2; ++k)
    for (int64_t j = 0; j < whole_columns; j += width)
      interleave<width>(from.from(2 * k, j).data, from.row_step, place(k, j));
  for (int64_t j = rows % 2 ? 0 : whole_columns; j < columns; ++j) {
    int64_t k = j < whole_columns ? rows / 2 : 0;
    pair_up(from.from(2 * k, j).data, from.row_step, rows - 2 * k, place(k, j), tile_columns);
  }
  return {to, tile_columns, panel_step};
}

}  // namespace ruda
