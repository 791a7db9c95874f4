"""What each rank of `ruda-compile evaluate` runs."""

import json
import math

from ruda_compile.cli.progress import evaluation_text, is_first_rank, say
from ruda_compile.cli.tasks import DPO
from ruda_compile.cli.train.memory import Memory
from ruda_compile.cli.train.restored_job import RestoredJob
from ruda_compile.cli.train.runner import Runner, as_a_rank
from ruda_compile.distributed.consistency import require_equal
from ruda_compile.distributed.control import connect
from ruda_compile.errors import RudaError


def evaluate_rank(job: RestoredJob) -> int:
    options, facts = job.options, {}
    with as_a_rank(job):
        memory = Memory(options)
        model, corpus = job.build()
        rows = corpus.eval_rows
        assert rows is not None
        require_equal(connect(), {"--data": rows.digest()[:12], "--batch-size": str(options.batch_size)})
        runner = Runner(job, model, rows, memory, lambda: say(f"Evaluating {len(rows):,} rows."))
        del model
        runner.program.requires_grad_(False)  # or else gradients and optimizer state would have to fit
        runner.fit_micro_batch()
        if job.saved is not None and job.checkpoint is not None:
            if options.task == DPO:
                runner.reference.require_same(job.saved.reference, options.precision)
                runner.reference.fill(rows, list(rows.in_order(job.batch_size)))
            # A live run may have put a later one in its place by now.
            facts["step"] = runner.load(job.checkpoint)["step"]
        facts |= runner.evaluate(rows)
    if not math.isfinite(facts["eval_loss"]):
        raise RudaError(f"The evaluation loss is {facts['eval_loss']}. Check the weights.")
    if is_first_rank():
        print(json.dumps(facts) if options.json else evaluation_text(facts), flush=True)
    return 0
