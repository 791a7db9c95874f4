r"""Direct preference optimisation on ranks.

TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file \
    --local-addr 127.0.0.1 --nproc-per-node 2 examples/dpo.py --model distilbert/distilgpt2
"""

import argparse
import copy
import os

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import ruda_compile as rc

BETA = 0.1
PREFERENCES = [
    ("The ferry leaves at", " seven, from the north pier.", " whenever, probably."),
    ("Two and two make", " four.", " five, more or less."),
    ("Water freezes at", " zero degrees Celsius.", " noon."),
]


class PolicyAndReference(nn.Module):
    """The frozen reference is part of the module, so it is sharded too."""

    def __init__(self, model):
        super().__init__()
        self.policy, self.reference = model, copy.deepcopy(model).requires_grad_(False)


def collate(tokenizer, preferences):
    """Padding lies on the right, where no token of an answer sees it."""
    batch = {}
    for column, side in enumerate(("chosen", "rejected"), start=1):
        pairs = [
            (tokenizer.encode(row[0]), tokenizer.encode(row[column], add_special_tokens=False))
            for row in preferences
        ]
        length = max((len(prompt) + len(answer) for prompt, answer in pairs), default=2)
        tokens = batch[f"{side}_ids"] = torch.zeros(len(pairs), length, dtype=torch.int64)
        labels = batch[f"{side}_labels"] = torch.full_like(tokens, -100)
        for row, (prompt, answer) in enumerate(pairs):
            tokens[row, : len(prompt + answer)] = torch.tensor(prompt + answer)
            labels[row, len(prompt) : len(prompt + answer)] = torch.tensor(answer)
    return batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    batch = collate(AutoTokenizer.from_pretrained(options.model), PREFERENCES[rank::world])
    program = rc.compile(
        PolicyAndReference(AutoModelForCausalLM.from_pretrained(options.model)), batch, objective=rc.DPO(BETA)
    )
    optimizer = rc.AdamW(program, lr=1e-5)
    for step in range(1, options.steps + 1):
        loss = program.step(batch)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.global_mean():.4f} over {loss.global_count} pairs")


if __name__ == "__main__":
    main()
