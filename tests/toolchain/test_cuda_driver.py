"""The calls that reach the CUDA driver, as a small library in its place records them."""

import os
import subprocess
import sys

import pytest

from tests import ROOT

RECORDER = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
static void* current;
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(long* context, int device) { *context = 100 + device; return 0; }
int cuCtxGetCurrent(void** context) { *context = current; return 0; }
int cuCtxPushCurrent(void* context) { current = context; return 0; }
int cuCtxPopCurrent(void** context) { *context = current; current = 0; return 0; }
int cuModuleLoadData(long* module, const char* image) {
    *module = 7;
    return memcmp(image, "\177ELF", 4) ? 200 : 0;
}
int cuModuleGetFunction(long* function, long module, const char* name) {
    *function = module + 1;
    return strcmp(name, "scale") ? 500 : 0;
}
int cuLaunchKernel(long function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                   unsigned, long stream, void** args, void** extra) {
    printf("context %ld function %ld grid %u %u %u threads %u stream %ld: %ld %g %d\n", (long)current,
           function, x, y, z, threads, stream, *(long*)args[0], *(float*)args[1], extra != 0);
    return threads > 1024;
}
int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long, void*) {
    *address = dlsym(RTLD_DEFAULT, name);
    return 0;
}
}
"""
LAUNCHING = """
import ctypes, torch
from ruda_compile.errors import BuildError
from ruda_compile.toolchain import cuda_driver

ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
torch.cuda.get_device_capability = lambda device: (9, 0)
cuda_driver.current_raw_stream = lambda index: 40 + index
cuda_driver.cubin = lambda source, architecture: b"\\x7fELF"  # NVRTC would call the driver too
values = ctypes.c_long(12), ctypes.c_float(0.5)
addresses = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
for name, threads in ("scale", 64), ("scale", 2048), ("absent", 64):
    try:
        launch = cuda_driver.GpuDriver().load("", name, torch.device("cuda", 1))
        launch(2, 3, 4, threads, ctypes.addressof(addresses))
    except BuildError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the driver's library is Linux's")
def test_a_launch_reaches_the_driver_in_torchs_context_and_stream(tmp_path):
    build = [
        "g++",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        tmp_path / "libcuda.so.1",
        "-xc++",
        "-",
    ]
    subprocess.run(build, input=RECORDER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(ROOT)}

    result = subprocess.run(
        [sys.executable, "-c", LAUNCHING], env=environment, capture_output=True, text=True
    )

    assert sorted(result.stdout.splitlines()) == [
        "context 101 function 8 grid 2 3 4 threads 2048 stream 41: 12 0.5 0",
        "context 101 function 8 grid 2 3 4 threads 64 stream 41: 12 0.5 0",
        "cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE.",
        "cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND.",
    ], result.stderr
