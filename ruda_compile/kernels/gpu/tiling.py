"""How a streaming GPU kernel divides its work."""

from dataclasses import dataclass, replace


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


@dataclass(frozen=True)
class Tiling:
    """A block of `threads` takes `rows` rows. In a flat tensor, a row is one element."""

    threads: int
    rows: int
    columns: int = 0  # of one block, where several blocks share a row
    step: int = 0  # the columns of one turn, where a block loops along its rows
    kept: int = 0  # vectors that a thread holds in registers between two passes along a row
    most_blocks: int = 2**31 - 1  # blocks loop if there is more work

    def fitted(self, width: int) -> "Tiling":
        """This tiling, without the threads and columns that rows of `width` would leave idle."""
        enclosing = 1 << (width - 1).bit_length()
        if self.columns > enclosing:
            return replace(self, columns=enclosing, rows=self.rows * min(self.columns // enclosing, 64))
        if self.step > enclosing and self.threads > 32:
            return replace(self, threads=self.threads // 2, step=self.step // 2).fitted(width)
        return self

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        across = ceil_div(width, self.columns) if self.columns else 1
        return min(ceil_div(rows, self.rows), self.most_blocks), across


# The three kernels of the counting sort agree on these, in both targets.
SORT_CHUNK = Tiling(threads=256, rows=256)
SORT_SCAN = Tiling(threads=512, rows=1, step=4096)
# Of the kernels that take a list of tensors. Every tensor gets the same number of blocks.
LISTED = Tiling(threads=256, rows=2048, most_blocks=1024)


def power_of_two(number: int) -> int:
    """The smallest one that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
