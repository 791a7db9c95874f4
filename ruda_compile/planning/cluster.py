"""What the cost model assumes about devices and the links between them."""

import math
from dataclasses import dataclass, replace

_FP32_SLOWDOWN = 10


@dataclass(frozen=True)
class Cluster:
    """Sustained rates of one rank's device, in bytes or FLOPs a second. The defaults are for an H100.

    Unless it `overlaps` them with computation, a transfer takes the device's own time.
    """

    name: str = "H100"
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
    host_bandwidth: float = 40e9
    overlaps: bool = True

    @property
    def usable_memory(self) -> int:
        return int(self.memory * self.usable_share)

    def in_precision(self, precision: str) -> "Cluster":
        """A GPU's rate is given for bf16."""
        slower = precision == "fp32" and self.overlaps
        return replace(self, flops=self.flops / _FP32_SLOWDOWN) if slower else self

    def compute_seconds(self, flops: int, moved_bytes: int) -> float:
        return self.launch_seconds + max(flops / self.flops, moved_bytes / self.memory_bandwidth)

    def transfer_seconds(self, kind: str, size: int, members: int, stride: int) -> float:
        """The group's `members` are `stride` ranks apart."""
        local = min(members, max(self.gpus_per_node // stride, 1))
        if kind == "send":
            return self.hop_seconds + size / (
                self.link_bandwidth if local == members else self.network_bandwidth
            )
        if kind == "all_to_all":
            seconds = max((local - 1) / self.link_bandwidth, (members - local) / self.network_bandwidth)
        else:
            # A node's members each run a ring through their own network port.
            rate = self.link_bandwidth if local == members else local * self.network_bandwidth
            seconds = (members - 1) * (2 if kind == "all_reduce" else 1) / min(rate, self.link_bandwidth)
        return self.hop_seconds * math.ceil(math.log2(members)) + seconds * size / members

    def assumptions(self) -> list[str]:
        return [
            f"Each {self.name} has {self.memory / 1e9:g} GB, and tensors may take {self.usable_share:.0%}. "
            f"It sustains {self.flops / 1e12:g} TFLOP/s and {self.memory_bandwidth / 1e9:g} GB/s; a kernel "
            f"takes the longer of the two times, plus {self.launch_seconds * 1e6:g} us.",
            f"A node has {self.gpus_per_node}. Each sends {self.link_bandwidth / 1e9:g} GB/s inside it "
            f"and {self.network_bandwidth / 1e9:g} GB/s out of it; a collective adds "
            f"{self.hop_seconds * 1e6:g} us for each doubling of its group.",
            f"Collectives run one at a time, {'beside' if self.overlaps else 'between'} the kernels, in the "
            "program's order. Tokens spread evenly over the experts. The host takes no time.",
        ]


# Round figures: about half of the peak rate of dense bf16 matmuls, and three quarters of the bandwidths.
GPUS = {
    cluster.name: cluster
    for cluster in (
        Cluster(),
        Cluster("H200", 141e9, memory_bandwidth=3600e9),
        Cluster("B200", 180e9, 1100e12, 6000e9, link_bandwidth=700e9),
        Cluster(
            "A100", 80e9, 200e12, 1500e9, link_bandwidth=230e9, network_bandwidth=22e9, host_bandwidth=20e9
        ),
        Cluster(
            "L40S", 48e9, 180e12, 650e9, link_bandwidth=22e9, network_bandwidth=11e9, host_bandwidth=20e9
        ),
    )
}


def of_cores(cores: int, memory: int, ranks_per_node: int) -> Cluster:
    """Ranks that have so many cores each, with AVX2."""
    rates = {
        "link_bandwidth": 2.5e9,
        "network_bandwidth": 1e9,
        "launch_seconds": 50e-6,
        "hop_seconds": 700e-6,
    }
    return Cluster("CPU rank", memory, cores * 70e9, 14e9, ranks_per_node, overlaps=False, **rates)
