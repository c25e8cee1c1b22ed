"""The GPUs that work by name. docs/costs.md gives the sources, and says which figures are fitted or assumed."""

import re
from dataclasses import replace
from typing import Any

from explorer.errors import ExplorerError, nearest, shown
from explorer.hardware.constants import FITTED, Kernels, Links
from explorer.hardware.gpu import GPU

A100, H100, L40S = "A100-SXM-80GB", "H100-SXM-80GB", "L40S"
CAPPED_H100 = "H100-96GB-HBM2e-500W"
_HOPPER = (67, 494.5, 989, 989, "450GB/s", "400Gb/s", 132)

# Each GPU; the one whose matmul constants it uses; and the one whose attention and link constants it uses.
_ENTRIES = (
    (GPU("V100-SXM2", "16GiB", "900GB/s", 15.7, None, 125, None, "150GB/s", sms=80), A100, A100),
    (GPU("T4", "16GiB", "320GB/s", 8.1, None, 65, None, "15.75GB/s", sms=40), L40S, A100),
    (GPU("L4", "24GiB", "300GB/s", 30.3, 60, 121, 121, "31GB/s", sms=58), L40S, A100),
    (GPU(L40S, "48GiB", "864GB/s", 91.6, 183, 362, 362, "31GB/s", "50Gb/s", 142), L40S, A100),
    (GPU("A100-SXM-40GB", "40GiB", "1555GB/s", 19.5, 156, 312, 312, "300GB/s", "200Gb/s"), A100, A100),
    (GPU(A100, "80GiB", "2039GB/s", 19.5, 156, 312, 312, "300GB/s", "200Gb/s"), A100, A100),
    (GPU("A100-PCIe-80GB", "80GiB", "1940GB/s", 19.5, 156, 312, 312, "31GB/s"), A100, A100),
    (GPU(H100, "80GiB", "3350GB/s", *_HOPPER), H100, H100),
    (GPU("H100-PCIe", "80GiB", "2000GB/s", 51, 378, 756, 756, "63GB/s", "50Gb/s", 114), H100, H100),
    (GPU("H100-96GB-HBM2e", "96GiB", "2400GB/s", *_HOPPER), H100, H100),
    (GPU(CAPPED_H100, "96GiB", "2400GB/s", *_HOPPER), H100, H100),
    (GPU("H200-SXM", "141GiB", "4800GB/s", *_HOPPER), "H200-SXM", H100),
    (GPU("B200", "180GiB", "8000GB/s", 80, 1125, 2250, 2250, "900GB/s", "400Gb/s", 148), "B200", H100),
    (GPU("RTX-4090", "24GiB", "1008GB/s", 82.6, 82.6, 165.15, 165.15, "31GB/s", sms=128), A100, A100),
    (GPU("MI300X", "192GiB", "5300GB/s", 163.4, 653.7, 1300, 1300, "448GB/s", "400Gb/s", 304), H100, A100),
)
_ASSUMED: dict[str, dict[str, float]] = {
    f"like {H100}": {"attention_efficiency": 0.36},  # FlashAttention-2 does not use Hopper's newer instructions
    "T4": {"clock": 0.7},  # it and the L4 are held to about 70 W
    "L4": {"clock": 0.85},
    "H100-PCIe": {"clock": 0.8},
    "B200": {"attention_efficiency": 0.25},
    # These two follow the best matmul rate that is published for them, over that of the GPU whose constants they use.
    "A100-PCIe-80GB": {"clock": 252.9 / 271.2},
    "MI300X": {"clock": 668.4 / 1300 / (794.5 / 989)},
}


def build(fitted: dict[str, Any]) -> dict[str, GPU]:
    """The catalogue with these fitted constants."""
    steps, catalogue = fitted["steps"], {}
    for gpu, matmuls_like, family in _ENTRIES:
        whole_steps = steps.get("all", {}) | _ASSUMED.get(f"like {family}", {}) | steps.get(f"like {family}", {})
        own = _ASSUMED.get(gpu.name, {}) | steps.get(gpu.name, {})
        evidence = {"matmul bfloat16": fitted["kernels"], "link": fitted["links"], "steps": steps}
        catalogue[gpu.name] = replace(
            gpu,
            kernels=Kernels(**fitted["kernels"].get(matmuls_like, {}) | whole_steps | own),
            links=Links(**fitted["links"].get("all", {}) | fitted["links"].get(family, {})),
            measured=tuple(what for what, table in evidence.items() if gpu.name in table),
        )
    return catalogue


CATALOGUE = build(FITTED)
_USUAL = (H100, A100)  # what "h100" and "a100" mean
# Where a source does not say which H100 it used, the slowest with NVLink is the safe guess.
_ALIASES = {frozenset({"h100", "unspecified"}): CAPPED_H100}
_FILLER = {"nvidia", "tesla", "geforce", "amd", "instinct", "hbm3", "hbm3e", "oam"}


def _words(name: str) -> set[str]:
    name = re.sub(r"(\d) gb", r"\1gb", re.sub(r"sxm\d", "sxm", name.lower().replace("gib", "gb")))
    return set(re.findall(r"[a-z0-9]+", name.replace("rtx", "rtx "))) - _FILLER


def find_gpu(gpu: object) -> GPU:
    """A catalogue entry from its name in any case, a short name, or the name that nvidia-smi prints."""
    if isinstance(gpu, GPU):
        return gpu
    wanted = _words(gpu) if isinstance(gpu, str) else set()
    if alias := _ALIASES.get(frozenset(wanted)):
        return CATALOGUE[alias]
    matches = [
        entry
        for entry in CATALOGUE.values()
        if wanted <= _words(f"{entry.name} {entry.memory >> 30}GB")
        and wanted & {re.findall(r"[a-z]*\d+[a-z]*", entry.name.lower())[0]}
    ]
    if not matches:
        raise ExplorerError(
            f"the GPU {shown(gpu)} is not in the catalogue. Nearest: {nearest(gpu, CATALOGUE)}. For any other, pass "
            "explorer.GPU(name, memory, memory_bandwidth, fp32_tflops, ...), or the file that calibrate() wrote."
        )
    return min(matches, key=lambda entry: entry.name not in _USUAL)
