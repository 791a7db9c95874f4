"""What a model is trained to do."""

CAUSAL, SEQ2SEQ, CLASSIFICATION = TASKS = ("causal", "seq2seq", "classification")
