"""A run's optimizer, and its settings at each step."""

import argparse

from ruda_compile import AdamW, Muon, Program
from ruda_compile.cli.train.options import learning_rate_at
from ruda_compile.hf.conventions import undecayed


class Updates:
    def __init__(self, program: Program, options: argparse.Namespace) -> None:
        self._options, spared = options, set() if options.decay_all else undecayed(program)
        named = list(program.named_parameters())
        self._spared = {id(each) for name, each in named if name in spared}
        parts = ([each for name, each in named if (name in spared) == spares] for spares in (False, True))
        groups, limit = [{"params": part} for part in parts if part], options.clip or None
        self.optimizer: AdamW | Muon
        if options.optimizer == "muon":
            # Its updates are then as large as AdamW's, so one --lr suits all parameters and both optimizers.
            self.optimizer = Muon(groups, options.lr, adjust_lr_fn="match_rms_adamw", max_grad_norm=limit)
        else:
            self.optimizer = AdamW(groups, options.lr, max_grad_norm=limit)

    def apply(self, step: int) -> float:
        """Collective. Gives the learning rate."""
        rate = learning_rate_at(step, self._options)
        for group in self.optimizer.param_groups:  # each time, since a checkpoint brings its own settings
            decays = id(group["params"][0]) not in self._spared
            group.update(lr=rate, weight_decay=self._options.weight_decay * decays)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rate
