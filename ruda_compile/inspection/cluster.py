"""What the cost model assumes about GPUs and the links between them."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    """Sustained rates of one GPU, in bytes or FLOPs a second. The defaults are round figures for an H100."""

    memory: float = 80e9
    flops: float = 500e12
    memory_bandwidth: float = 2500e9
    gpus_per_node: int = 8
    link_bandwidth: float = 350e9
    network_bandwidth: float = 45e9
    # The rest goes to the driver, the collectives' buffers and the allocator's gaps.
    usable_share: float = 0.9
    launch_seconds: float = 3e-6
    hop_seconds: float = 10e-6

    def compute_seconds(self, flops: int, moved_bytes: int) -> float:
        return self.launch_seconds + max(flops / self.flops, moved_bytes / self.memory_bandwidth)

    def transfer_seconds(self, kind: str, size: int, members: int, stride: int) -> float:
        """The group's `members` are `stride` ranks apart."""
        local = min(members, max(self.gpus_per_node // stride, 1))
        if kind == "all_to_all":
            seconds = max((local - 1) / self.link_bandwidth, (members - local) / self.network_bandwidth)
        else:
            # A node's members each run a ring through their own network port.
            rate = self.link_bandwidth if local == members else local * self.network_bandwidth
            seconds = (members - 1) * (2 if kind == "all_reduce" else 1) / min(rate, self.link_bandwidth)
        return self.hop_seconds * math.ceil(math.log2(members)) + seconds * size / members

    def assumptions(self) -> list[str]:
        return [
            f"A GPU has {self.memory / 1e9:g} GB, of which tensors may take {self.usable_share:.0%}. "
            f"It sustains {self.flops / 1e12:g} TFLOP/s and {self.memory_bandwidth / 1e9:g} GB/s; a kernel "
            f"takes the longer of the two times, plus {self.launch_seconds * 1e6:g} us.",
            f"A node has {self.gpus_per_node} GPUs. Each sends {self.link_bandwidth / 1e9:g} GB/s inside it "
            f"and {self.network_bandwidth / 1e9:g} GB/s out of it; a collective adds "
            f"{self.hop_seconds * 1e6:g} us for each doubling of its group.",
            "Collectives run one at a time, beside the kernels, in the program's order. Tokens spread evenly "
            "over the experts. The host and the optimizer take no time.",
        ]
