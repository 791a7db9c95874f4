"""TRL's trainers, compiled and sharded. They take what their namesakes take, and `mesh=`."""

from ruda_compile.integrations.dpo import DPOTrainer
from ruda_compile.integrations.sft import SFTTrainer

__all__ = ["DPOTrainer", "SFTTrainer"]
