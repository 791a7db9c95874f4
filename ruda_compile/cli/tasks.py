"""What a model is trained to do."""

CAUSAL, SEQ2SEQ, CLASSIFICATION = TASKS = ("causal", "seq2seq", "classification")
DPO = "dpo"


def model_task(task: str | None) -> str | None:
    """The one of `TASKS` whose class of model this task trains."""
    return CAUSAL if task == DPO else task
