"""The ranks behind a job of `benchmarks.trainers`. They pause `train()` after each step for a command."""

import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from datasets import load_from_disk

from benchmarks.jobs import RUDA
from benchmarks.trainers import TrainerSetup
from benchmarks.worker import peak_resident_bytes
from ruda_compile.distributed.launch import launch


class UnderFsdp2(transformers.Trainer):
    """accelerate's own FSDP2 path works on CPU ranks, but accelerate only selects it on accelerators."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        self.accelerator.state.distributed_type = DistributedType.FSDP
        self.is_fsdp_enabled = True


class Commanded(transformers.TrainerCallback):
    """A step is timed from one log to the next, so its data, update and metrics count."""

    def __init__(self, driver: Connection) -> None:
        self._driver, self._peak_before_reset, self._started = driver, 0, 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._serve_until_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self._driver.send((time.perf_counter() - self._started, logs["loss"]))
        self._serve_until_step()

    def _serve_until_step(self) -> None:
        while (command := self._driver.recv()) != "step":
            peak = peak_resident_bytes()
            self._driver.send({"steps": peak, "process": max(peak, self._peak_before_reset)})
            if command == "reset_peak":
                self._peak_before_reset = peak
                Path("/proc/self/clear_refs").write_text("5")
        dist.all_reduce(torch.zeros(1))
        self._started = time.perf_counter()


def serve(system: str, setup: TrainerSetup, connections: list[Connection]) -> None:
    name, workload = f"{setup.method}Trainer", setup.workload
    if system == RUDA:
        import ruda_compile.trl

        kind, sharding = getattr(ruda_compile.trl, name), {}
    else:
        kind, sharding = type(name, (UnderFsdp2, getattr(trl, name)), {}), {"fsdp": True}
    args = getattr(trl, f"{setup.method}Config")(
        output_dir=str(setup.folder / system),
        per_device_train_batch_size=setup.samples,
        learning_rate=workload.lr,
        max_steps=workload.steps + 2,  # the driver leaves before the end
        gradient_checkpointing=setup.checkpointing,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=False,
        use_cpu=True,
        **sharding,
    )
    data = load_from_disk(str(setup.folder / "data"))
    callbacks = [Commanded(connections[dist.get_rank()])]
    trainer = kind(str(setup.folder / "model"), args=args, train_dataset=data, callbacks=callbacks)
    try:
        trainer.train()
    except EOFError:
        return


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    connections = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    for connection in connections:
        os.set_inheritable(connection.fileno(), False)
    system, setup = connections[0].recv()
    launch(serve, setup.ranks, system, setup, connections, threads=setup.threads, disposable=True)


if __name__ == "__main__":
    main()
