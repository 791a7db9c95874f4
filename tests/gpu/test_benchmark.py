from benchmarks.gpu import library_kernels


def test_the_kernel_benchmark_runs_at_toy_sizes(device):
    rows = library_kernels.run(device, toy=True)

    assert {row["target"] for row in rows} == {"triton", "cuda"}
    assert [row for row in rows if not row["correct"]] == []
