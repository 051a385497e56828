"""Published figures of GPUs, and the share of them that eager PyTorch and NCCL reach. docs/layouts.md explains each."""

import attrs

GB, TERA = 10**9, 10**12


@attrs.frozen
class Device:
    """Dense FLOP/s, and bytes a second in one direction. `link` joins a host's GPUs, and each has its own `network`.

    `matmuls` and `attention` are the shares of `flops` that those kernels sustain in a long job.
    """

    title: str
    memory: float
    bandwidth: float
    flops: float
    fp32_flops: float
    link: float
    network: float
    matmuls: float
    attention: float
    source: str
    ranks_per_host: int = 8


def _datasheets(gpu: str) -> str:
    return f"NVIDIA's datasheets of the {gpu} and the DGX {gpu}"


DEVICES = {
    "a100": Device(
        "A100 SXM", 80 * GB, 2039 * GB, 312 * TERA, 19.5 * TERA, 300 * GB, 25 * GB, 0.75, 0.6, _datasheets("A100")
    ),
    "h100": Device(
        "H100 SXM", 80 * GB, 3350 * GB, 989 * TERA, 67 * TERA, 450 * GB, 50 * GB, 0.65, 0.55, _datasheets("H100")
    ),
    "h200": Device(
        "H200 SXM", 141 * GB, 4800 * GB, 989 * TERA, 67 * TERA, 450 * GB, 50 * GB, 0.65, 0.55, _datasheets("H200")
    ),
    "b200": Device(
        "B200", 180 * GB, 8000 * GB, 2250 * TERA, 75 * TERA, 900 * GB, 50 * GB, 0.6, 0.45, _datasheets("B200")
    ),
}

# Shares of the memory's bandwidth: a plain copy or a matmul's weights, and operators that cast, broadcast or stride.
STREAMING, ELEMENTWISE = 0.9, 0.65
# Shares of a wire's rate that NCCL reports as bus bandwidth.
LINK, NETWORK = 0.8, 0.9
# Seconds: the least that a kernel takes, and the host's time for an eager operator.
KERNEL, OPERATOR = 3e-6, 10e-6
# Seconds: starting a collective, and each hop inside a host and between two.
COLLECTIVE, LINK_HOP, NETWORK_HOP = 6e-6, 0.6e-6, 8e-6
# NCCL's kernels take some of the SMs, so this share of a hidden collective's time is still lost.
CONTENTION = 0.15
# The share of sequence parallelism's collectives that the matmuls next to them hide, inside a host.
FUSED_OVERLAP = 0.5
# The standard deviation of equal GPUs' speeds. A step waits for the slowest.
SPREAD = 0.015
