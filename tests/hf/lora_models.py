"""peft models whose adapters all have gradients."""

import peft
import torch

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(model, **options):
    """B is random, or A's gradient would be zero."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options}))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model
