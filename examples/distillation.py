r"""A small student learns from a frozen teacher and from the text itself, on ranks.

TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file \
    --local-addr 127.0.0.1 --nproc-per-node 2 examples/distillation.py --teacher distilbert/distilgpt2
"""

import argparse
import copy
import os

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import ruda_compile as rc

TEMPERATURE = 2.0
TEXTS = [
    "The ferry leaves at seven, from the north pier.",
    "Two and two make four.",
    "Water freezes at zero degrees Celsius, and boils at a hundred.",
]


class StudentAndTeacher(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher.requires_grad_(False)


def distillation(models, batch):
    """Two terms, each divided by its own count: the labels, and the visible tokens."""
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    logits, taught = models.student(**inputs).logits, models.teacher(**inputs).logits
    targets = batch["labels"][:, 1:]
    hard = functional.cross_entropy(logits[:, :-1].transpose(1, 2), targets, reduction="none")
    own, wanted = ((part / TEMPERATURE).log_softmax(-1) for part in (logits, taught))
    soft = (wanted.exp() * (wanted - own)).sum(-1) * TEMPERATURE**2
    visible = batch["attention_mask"] != 0
    return {
        "labels": rc.LossTerms(hard, valid=targets != -100),
        "teacher": rc.LossTerms(torch.where(visible, soft, 0), valid=visible),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    tokenizer = AutoTokenizer.from_pretrained(options.teacher, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = {
        key: rows[rank::world] for key, rows in tokenizer(TEXTS, padding=True, return_tensors="pt").items()
    }
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher)
    config = copy.deepcopy(teacher.config)
    config.num_hidden_layers = 2
    torch.manual_seed(0)
    models = StudentAndTeacher(AutoModelForCausalLM.from_config(config), teacher)
    program = rc.compile(models, batch, objective=distillation)
    optimizer = rc.AdamW(program, lr=1e-3)
    for step in range(1, options.steps + 1):
        loss = program.step(batch)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}:", *(f"{name} {term.global_mean():.4f}" for name, term in loss.terms.items()))


if __name__ == "__main__":
    main()
