"""Building and loading C++, and the same kernels under other instruction sets."""

import dataclasses
import platform
import shutil
import tempfile

import pytest
import torch

from ruda_compile import ops
from ruda_compile.errors import BuildError, UnsupportedError
from ruda_compile.kernels.cpu.library import CpuLibrary
from ruda_compile.kernels.cpu.matmul import Matmuls
from ruda_compile.kernels.cpu.units import Units
from ruda_compile.ops.loss import LossRule
from ruda_compile.toolchain import cpp
from ruda_compile.toolchain.cpp import load_libraries
from tests.kernels.cpu import test_attention, test_loss
from tests.kernels.cpu.reference import assert_matches, exact, matrix

ANSWER = 'extern "C" int answer() { return VALUE; }'


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


def wrap_compiler(tmp_path, monkeypatch, script):
    wrapper = tmp_path / "compiler"
    real = shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")
    wrapper.write_text(f'#!/bin/sh\n{script}\nexec {real} "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", str(wrapper))


def test_builds_are_reused_until_the_flags_change(empty_cache, tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, f'[ "$1" = --version ] || echo >> {tmp_path}/builds')
    for value in 1, 2, 1:
        monkeypatch.setenv("RUDA_CXXFLAGS", f"-DVALUE={value}")
        assert [library.answer() for library in load_libraries([ANSWER, ANSWER])] == [value, value]
    assert len(list(empty_cache.rglob("*.so"))) == (tmp_path / "builds").read_text().count("\n") == 2


def test_a_build_that_a_signal_ended_is_repeated(empty_cache, tmp_path, monkeypatch):
    count = f'echo "$1" >> {tmp_path}/builds; [ $(wc -l < {tmp_path}/builds) = 1 ] && kill -TERM $$'
    wrap_compiler(tmp_path, monkeypatch, f'[ "$1" = --version ] || {{ {count}; }}')
    monkeypatch.setenv("RUDA_CXXFLAGS", "-DVALUE=7")
    assert load_libraries([ANSWER])[0].answer() == 7
    assert (tmp_path / "builds").read_text().split() == ["-fopenmp", "-fopenmp"]


def test_no_compiler_is_reported_with_the_way_out(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    library = CpuLibrary()
    assert set(library.sources(["matmul", "topk"], torch.bfloat16)) == {"gemm_float32.cpp"}
    with pytest.raises(BuildError, match=r"need a C\+\+ compiler.*Install g\+\+"):
        library.prepare(["adamw"], torch.float32)


@pytest.mark.parametrize("compiler", ["/nowhere/c++", "false", "'unclosed"])
def test_a_broken_compiler_is_named(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BuildError, match="CXX") as caught:
        load_libraries([ANSWER])
    assert compiler in str(caught.value)


def test_a_failed_build_shows_the_compilers_message(empty_cache):
    with pytest.raises(BuildError, match="VALUE"):
        load_libraries([ANSWER])


def test_an_integer_dtype_is_refused():
    with pytest.raises(UnsupportedError, match="int32"):
        CpuLibrary().sources(["combine_rows"], torch.int32)


def test_a_compiler_without_openmp_still_does_all_the_work(empty_cache, tmp_path, monkeypatch, threads):
    wrap_compiler(tmp_path, monkeypatch, 'for flag; do [ "$flag" = -fopenmp ] && exit 1; done')
    out, part = torch.zeros(200_000), torch.randn(200_000)
    CpuLibrary().sum_into(out, [part, part])
    assert torch.equal(out, part * 2)


def test_loading_kernels_keeps_denormals(library):
    library.prepare(["adamw", "matmul"], torch.float32)
    assert torch.tensor(1e-40) * 2 > 0


def test_the_faster_gemm_is_measured_once_per_machine(empty_cache, monkeypatch):
    units, threads = Units(), torch.get_num_threads()
    verdict = Matmuls(units).template_wins(torch.float32)
    assert torch.get_num_threads() == threads
    monkeypatch.setattr(Matmuls, "_write_winner", lambda *_: pytest.fail("measured again"))
    assert Matmuls(units).template_wins(torch.float32) == verdict


@pytest.mark.parametrize(("lead", "winner"), [(0.8, "template"), (1.05, "template"), (1.3, "torch")])
def test_torchs_gemm_needs_a_clear_lead_and_one_slow_run_changes_nothing(tmp_path, monkeypatch, lead, winner):
    costs = []
    monkeypatch.setattr("time.thread_time", lambda: sum(costs))
    monkeypatch.setattr(Matmuls, "with_template", lambda *_: costs.append(lead if costs else 100))
    monkeypatch.setattr(Matmuls, "with_torch", lambda *_: costs.append(1))
    Matmuls(Units())._write_winner(torch.float32, tmp_path / "verdict")
    assert (tmp_path / "verdict").read_text() == winner


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-march=x86-64"])
def test_narrower_vectors(monkeypatch, flags):
    monkeypatch.setenv("RUDA_CXXFLAGS", flags)
    monkeypatch.setattr(Matmuls, "template_wins", lambda self, dtype: True)
    torch.manual_seed(0)
    library, dtype = CpuLibrary(), torch.float32
    for layout in "rows", "columns":
        args = matrix(101, 700, dtype, layout), matrix(700, 86, dtype, layout), torch.randn(86)
        assert_matches(library.matmul(*args, dtype), exact(ops.matmul, *args, torch.float64), dtype)
    parts = test_attention.inputs((2, 131, 131, 4, 2, 22, 40), dtype)
    test_attention.check(library, *parts, None, None, True, 0.2)
    test_loss.check_rows(library, torch.randn(9, 1031), test_loss.labels_for(9, 1031), LossRule(-100, 0.1))


@pytest.mark.parametrize("change", ["cpu", "compiler"])
def test_another_cpu_or_compiler_version_builds_its_own_entry(empty_cache, monkeypatch, change):
    source, compiler = 'extern "C" int answer() { return 42; }', cpp._compiler()
    (first,) = cpp.load_libraries([source])
    if change == "cpu":
        monkeypatch.setattr(cpp, "_host", lambda: "another processor")
    else:
        monkeypatch.setattr(cpp, "_compiler", lambda: dataclasses.replace(compiler, version="the next"))
    (second,) = cpp.load_libraries([source])
    assert first._name != second._name
    assert second.answer() == 42
