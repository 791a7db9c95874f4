"""The cluster that this job runs on."""

from dataclasses import replace

import torch

from ruda_compile.planning.cluster import GPUS, Cluster, of_cores
from ruda_compile.support.machine import total_memory, usable_cores


def this_cluster(device: torch.device, local: int) -> Cluster:
    """With `local` ranks on each node. A GPU that the table lacks gets an H100's rates."""
    if device.type == "cpu":
        return of_cores(max(usable_cores() // local, 1), total_memory() // local, local)
    facts, sharers = torch.cuda.get_device_properties(device), -(-local // torch.cuda.device_count())
    known = next((own for name, own in GPUS.items() if name in facts.name), Cluster())
    return replace(known, name=facts.name, memory=facts.total_memory // sharers, gpus_per_node=local)
