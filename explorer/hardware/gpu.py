"""A GPU's rates, and the catalogue."""

import math
import numbers
import re
from dataclasses import dataclass

from explorer.errors import ExplorerError, nearest
from explorer.units import parse_bandwidth, parse_bytes


@dataclass(frozen=True, init=False)
class GPU:
    """Dense peak rates of one GPU. A rate of None means that the GPU has no fast path for that type.

    `link` is what it can send to others in its node, and `network` its usual share of the node's network.
    """

    name: str
    memory: int
    memory_bandwidth: float
    fp32_tflops: float
    tf32_tflops: float | None
    fp16_tflops: float | None
    bf16_tflops: float | None
    link: float
    network: float

    def __init__(
        self,
        name: str,
        memory: float | str,
        memory_bandwidth: float | str,
        fp32_tflops: float,
        tf32_tflops: float | None = None,
        fp16_tflops: float | None = None,
        bf16_tflops: float | None = None,
        link: float | str = "31GB/s",
        network: float | str = "12.5Gb/s",
    ) -> None:
        rates = {"fp32": fp32_tflops, "tf32": tf32_tflops, "fp16": fp16_tflops, "bf16": bf16_tflops}
        for kind, rate in rates.items():
            valid = isinstance(rate, numbers.Real) and 0 < float(rate) < math.inf
            if not valid and (rate is not None or kind == "fp32"):
                raise ExplorerError(f"{kind}_tflops must be a positive number of TFLOP/s, not {rate!r}.")
        vars(self).update(
            {f"{kind}_tflops": rate and float(rate) for kind, rate in rates.items()},
            name=str(name),
            memory=parse_bytes("memory", memory),
            memory_bandwidth=parse_bandwidth("memory_bandwidth", memory_bandwidth),
            link=parse_bandwidth("link", link),
            network=parse_bandwidth("network", network),
        )

    def peak_flops(self, dtype: str, tf32: bool) -> float:
        """For matmuls, convolutions and attention, in FLOP/s."""
        fast = {
            "bfloat16": self.bf16_tflops,
            "float16": self.fp16_tflops,
            "float32": self.tf32_tflops if tf32 else None,
        }
        return 1e12 * (fast.get(dtype) or self.fp32_tflops / (2 if dtype == "float64" else 1))


# docs/costs.md gives the sources, and says which figures are assumed.
CATALOGUE = {
    gpu.name: gpu
    for gpu in (
        GPU("V100-SXM2", "16GiB", "900GB/s", 15.7, None, 125, None, "150GB/s"),
        GPU("T4", "16GiB", "320GB/s", 8.1, None, 65, None, "15.75GB/s"),
        GPU("L4", "24GiB", "300GB/s", 30.3, 60, 121, 121, "31GB/s"),
        GPU("L40S", "48GiB", "864GB/s", 91.6, 183, 362, 362, "31GB/s", "50Gb/s"),
        GPU("A100-SXM-40GB", "40GiB", "1555GB/s", 19.5, 156, 312, 312, "300GB/s", "200Gb/s"),
        GPU("A100-SXM-80GB", "80GiB", "2039GB/s", 19.5, 156, 312, 312, "300GB/s", "200Gb/s"),
        GPU("A100-PCIe-80GB", "80GiB", "1940GB/s", 19.5, 156, 312, 312, "31GB/s"),
        GPU("H100-SXM-80GB", "80GiB", "3350GB/s", 67, 494.5, 989, 989, "450GB/s", "400Gb/s"),
        GPU("H100-PCIe", "80GiB", "2000GB/s", 51, 378, 756, 756, "63GB/s", "50Gb/s"),
        GPU("H100-96GB-HBM2e-500W", "96GiB", "2400GB/s", 54, 396, 791, 791, "450GB/s", "400Gb/s"),
        GPU("H200-SXM", "141GiB", "4800GB/s", 67, 494.5, 989, 989, "450GB/s", "400Gb/s"),
        GPU("B200", "180GiB", "8000GB/s", 80, 1125, 2250, 2250, "900GB/s", "400Gb/s"),
        GPU("RTX-4090", "24GiB", "1008GB/s", 82.6, 82.6, 165.15, 165.15, "31GB/s"),
        GPU("MI300X", "192GiB", "5300GB/s", 163.4, 653.7, 1300, 1300, "448GB/s", "400Gb/s"),
    )
}
_USUAL = ("H100-SXM-80GB", "A100-SXM-80GB")  # what "h100" and "a100" mean
_FILLER = {"nvidia", "tesla", "geforce", "amd", "instinct", "hbm3", "hbm3e", "oam"}


def _words(name: str) -> set[str]:
    name = re.sub(r"(\d) gb", r"\1gb", re.sub(r"sxm\d", "sxm", name.lower().replace("gib", "gb")))
    return set(re.findall(r"[a-z0-9]+", name.replace("rtx", "rtx "))) - _FILLER


def find_gpu(gpu: object) -> GPU:
    """A catalogue entry from its name in any case, a short name, or the name that nvidia-smi prints."""
    if isinstance(gpu, GPU):
        return gpu
    wanted = _words(gpu) if isinstance(gpu, str) else set()
    matches = [
        entry
        for entry in CATALOGUE.values()
        if wanted <= _words(f"{entry.name} {entry.memory >> 30}GB")
        and wanted & {re.findall(r"[a-z]*\d+[a-z]*", entry.name.lower())[0]}
    ]
    if not matches:
        raise ExplorerError(
            f"the GPU {gpu!r} is not in the catalogue. Nearest: {nearest(gpu, CATALOGUE)}. "
            "For any other, pass explorer.GPU(name, memory, memory_bandwidth, fp32_tflops, ...)."
        )
    return min(matches, key=lambda entry: entry.name not in _USUAL)
