"""What each rank of `ruda-compile export` runs."""

from ruda_compile.cli.progress import is_first_rank, say
from ruda_compile.cli.train.checkpoints import on_first_rank
from ruda_compile.cli.train.memory import Memory
from ruda_compile.cli.train.restored_job import RestoredJob
from ruda_compile.cli.train.results import Result
from ruda_compile.cli.train.resuming import newest_checkpoint
from ruda_compile.cli.train.runner import Runner, as_a_rank


def export_rank(job: RestoredJob) -> int:
    assert job.saved is not None and job.checkpoint is not None
    out = job.out
    with as_a_rank(job):
        memory = Memory(job.options)
        model, corpus = job.build()
        runner = Runner(job, model, corpus.rows, memory, lambda: say(f"Reading {job.checkpoint}."))
        del model
        step = runner.load(job.checkpoint)["step"]
        Result(job, runner.program, corpus.stops).write()
        # An adapter's classes and the packing of its base are found there. A run's folder has its own.
        options = job.saved.options | ({"classes": corpus.classes} if corpus.classes else {})
        on_first_rank(out, lambda: None if newest_checkpoint(out) else out.write_options(options))
    if is_first_rank():
        print(f"Saved step {step} to {out.path}", flush=True)
    return 0
