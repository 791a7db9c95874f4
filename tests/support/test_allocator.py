import torch

from ruda_compile.support.allocator import empty, lasting_zeros

HOST = torch.device("cpu")


def test_a_buffer_is_reused_only_after_its_last_view_dies():
    first = empty((300_000, 64), torch.float32, HOST)
    address, view = first.data_ptr(), first[5:].fill_(7)
    del first
    empty((300_000, 64), torch.float32, HOST).zero_()
    assert (view == 7).all()
    del view
    assert empty((300_000, 64), torch.float32, HOST).data_ptr() == address


def test_varying_sizes_do_not_grow_the_touched_range():
    def highest_address(length):
        buffers = [empty((length, width), torch.float32, HOST) for width in (512, 2048, 64, 1024)]
        return max(buffer.data_ptr() + buffer.nbytes for buffer in buffers)

    longest = highest_address(4000)
    assert max(highest_address(length) for length in range(300, 4000, 37)) <= longest


def test_lasting_tensors_start_as_zeros_and_do_not_overlap():
    sizes, dtypes = [3, 0, 1_000_001, 5], [torch.bfloat16, torch.float32, torch.float32, torch.float64]
    tensors = lasting_zeros(sizes, dtypes, HOST)
    for tensor in tensors:
        tensor += 1
    assert [(tensor.sum().item(), tensor.dtype) for tensor in tensors] == list(
        zip(sizes, dtypes, strict=True)
    )
