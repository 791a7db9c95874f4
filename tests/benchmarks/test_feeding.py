import re

import pytest

from benchmarks.feeding.__main__ import MESHES, describe
from benchmarks.workloads import WORKLOADS
from tests.pool import process_context


@pytest.mark.slow
@pytest.mark.parametrize(("name", "waits"), [("toy", 0), ("toy-moe", 2)])
def test_only_an_expert_layer_waits_for_the_device(name, waits):
    with process_context().Pool(1) as pool:
        text = pool.apply(describe, (WORKLOADS[name], MESHES[name]))
    assert f"Waits for the device: {waits}, in 2 layers" in text
    theirs, model, step = map(int, re.findall(r"(\d+) +\d+\.\d$", text, re.MULTILINE))
    assert theirs > 20 and 20 < model < step
