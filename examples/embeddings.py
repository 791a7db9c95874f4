r"""Fine-tunes a sentence embedder with in-batch negatives. Every rank's answers are negatives for all.

TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file \
    --local-addr 127.0.0.1 --nproc-per-node 2 examples/embeddings.py

It prints the same losses on any number of ranks, and as plain PyTorch does with --eager.
"""

import argparse
import os

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import ruda_compile as rc

SCALE = 5.0
PAIRS = [
    ("When does the ferry leave?", "At seven, from the north pier."),
    ("When does the last ferry come back?", "Shortly before midnight."),
    ("Where do I buy a ticket?", "At the kiosk, or on board for a small fee."),
    ("What does a ticket cost?", "Four euros one way."),
    ("May I bring a bicycle?", "Yes, on the lower deck."),
    ("May I bring my dog?", "Only on a lead."),
    ("Is there anything to eat?", "The cafe sells soup and sandwiches."),
]


def embed(model, batch, side):
    mask = batch[f"{side}_mask"]
    states = model(input_ids=batch[f"{side}_ids"], attention_mask=mask).last_hidden_state
    return functional.normalize(rc.pool(states, mask, "mean")[0])


def ranking_loss(model, batch):
    """Written for one process. The compiler gathers the embeddings where they meet."""
    scores = embed(model, batch, "question") @ embed(model, batch, "answer").T * SCALE
    return functional.cross_entropy(scores, torch.arange(scores.shape[0], device=scores.device))


def encoded(tokenizer, pairs):
    batch = {}
    for side, texts in zip(("question", "answer"), zip(*pairs, strict=True), strict=True):
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        batch |= {f"{side}_ids": tokens["input_ids"], f"{side}_mask": tokens["attention_mask"]}
    return batch


def losses(name, steps, rank=0, world=1, eager=False):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    own = PAIRS[rank::world]
    if not eager:
        # Two pairs at a time, each padded to its own length.
        micro_batches = [encoded(tokenizer, own[start : start + 2]) for start in range(0, len(own), 2)]
        model = rc.compile(model, encoded(tokenizer, PAIRS), objective=ranking_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for _ in range(steps):
        if eager:
            (loss := ranking_loss(model, encoded(tokenizer, PAIRS))).backward()
        else:
            loss = model.step(micro_batches)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    for step, loss in enumerate(losses(options.model, options.steps, rank, world, options.eager), 1):
        if rank == 0:
            print(f"step {step}: {loss:.5f}")


if __name__ == "__main__":
    main()
