"""The tuner, on a stand-in clock so that no GPU is needed."""

import filelock
import pytest
import torch

from ruda_compile.errors import BuildError
from ruda_compile.toolchain import in_flight, tuning
from ruda_compile.toolchain.tuning import Tuner

GPU = torch.device("cuda", 0)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """A launch takes as many seconds as it returns."""
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("RUDA_TUNE", raising=False)
    monkeypatch.setattr(tuning, "device_seconds", lambda call, device: call())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"model {device.index}")


def never(config):
    pytest.fail("nothing should be timed")


def test_the_fastest_is_remembered_by_kernel_and_device(clock):
    assert Tuner(["kernel"], [3.0, 1.0, 2.0]).choose(GPU, float) == 1.0
    assert Tuner(["kernel"], [3.0, 1.0, 2.0]).choose(GPU, never) == 1.0
    assert Tuner(["other"], [3.0, 1.0, 2.0]).choose(GPU, lambda config: 1 / config) == 3.0
    assert (
        Tuner(["kernel"], [3.0, 1.0, 2.0]).choose(torch.device("cuda", 1), lambda config: 1 / config) == 3.0
    )


def test_noise_does_not_displace_the_default(clock):
    assert Tuner(["kernel"], [1.0, 0.995]).choose(GPU, float) == 1.0


def test_a_tiny_first_call_decides_for_this_process_only(clock):
    tuner = Tuner(["kernel"], [2.0, 1.0])

    assert tuner.choose(GPU, lambda config: config * 1e-6) == tuner.choose(GPU, never) == 2.0
    assert Tuner(["kernel"], [2.0, 1.0]).choose(GPU, float) == 1.0


def test_a_candidate_that_does_not_fit_is_skipped(clock):
    def launch(config):
        if config < 2:
            raise BuildError("out of shared memory")
        return config

    assert Tuner(["kernel"], [1.0, 3.0, 2.0]).choose(GPU, launch) == 2.0
    with pytest.raises(BuildError, match="shared memory"):
        Tuner(["kernel"], [1.0, 0.5]).choose(GPU, launch)


def test_overwritten_tensors_get_their_values_back(clock):
    state = torch.ones(3)
    Tuner(["kernel"], [2.0, 1.0]).choose(GPU, lambda config: state.add_(config)[0].item(), [state])
    assert state.tolist() == [1, 1, 1]


def test_nothing_is_timed_on_the_cpu_or_when_switched_off(clock, monkeypatch):
    assert Tuner(["kernel"], [2.0, 1.0]).choose(torch.device("cpu"), never) == 2.0
    monkeypatch.setenv("RUDA_TUNE", "0")
    assert Tuner(["kernel"], [2.0, 1.0]).choose(GPU, never) == 2.0


def test_timing_waits_for_collectives_and_a_known_choice_does_not(clock, monkeypatch):
    events = []
    monkeypatch.setattr(in_flight, "drains", [lambda: events.append("drained")])

    Tuner(["kernel"], [2.0, 1.0]).choose(GPU, lambda config: events.append(config) or config)
    assert events == ["drained", 2.0, 2.0, 1.0, 1.0]

    monkeypatch.setattr(in_flight, "drains", [lambda: pytest.fail("nothing should wait")])
    assert Tuner(["kernel"], [2.0, 1.0]).choose(GPU, never) == 1.0


def test_timing_holds_no_lock_and_the_first_choice_to_be_stored_stands(clock, tmp_path):
    def launch_while_a_peer_tunes(config):
        for lock in tmp_path.rglob("lock"):
            with filelock.FileLock(lock, timeout=0):
                pass
        assert Tuner(["kernel"], [3.0, 1.0, 2.0]).choose(GPU, lambda own: 1 + abs(own - 2)) == 2.0
        return config

    assert Tuner(["kernel"], [3.0, 1.0, 2.0]).choose(GPU, launch_while_a_peer_tunes) == 2.0
