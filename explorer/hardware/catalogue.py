"""The GPUs that work by name. docs/costs.md gives the sources, and says which figures are fitted or assumed."""

import re
from dataclasses import replace
from typing import Any

from explorer.errors import ExplorerError, nearest, shown
from explorer.hardware.constants import FITTED, AttentionRate, Kernels, Links
from explorer.hardware.gpu import GPU

A100, H100, L40S = "A100-SXM-80GB", "H100-SXM-80GB", "L40S"
CAPPED_H100 = "H100-96GB-HBM2e-500W"
_HOPPER = (67, 494.5, 989, 989, "450GB/s", "400Gb/s", 132)
_VOLTA = (15.7, None, 125, None, "150GB/s", "12.5Gb/s", 80)
_AMPERE = (19.5, 156, 312, 312)
_GB200 = GPU("GB200", "184GiB", "8000GB/s", 80, 1250, 2500, 2500, "900GB/s", "400Gb/s", 152, gpus_per_rack=72)

# Each GPU, with the memory that its driver gives torch; the GB that it is sold as; the GPU whose matmul constants it
# uses; and the one whose attention and link constants it uses. Of two that a short name fits, it means the first.
_ENTRIES = (
    (GPU("V100-SXM2", "15.75GiB", "900GB/s", *_VOLTA), 16, A100, A100),
    (GPU("V100-SXM2-32GB", "31.74GiB", "900GB/s", *_VOLTA), 32, A100, A100),
    (GPU("T4", "14.56GiB", "320GB/s", 8.1, None, 65, None, "15.75GB/s", sms=40), 16, L40S, A100),
    (GPU("A10G", "22.05GiB", "600GB/s", 31.5, 35, 70, 70, "31GB/s", sms=80), 24, A100, A100),
    (GPU("L4", "22.03GiB", "300GB/s", 30.3, 60, 121, 121, "31GB/s", sms=58), 24, L40S, A100),
    (GPU(L40S, "44.4GiB", "864GB/s", 91.6, 183, 362, 362, "31GB/s", "50Gb/s", 142), 48, L40S, A100),
    (GPU("A100-SXM-40GB", "39.49GiB", "1555GB/s", *_AMPERE, "300GB/s", "200Gb/s"), 40, A100, A100),
    (GPU(A100, "79.15GiB", "2039GB/s", *_AMPERE, "300GB/s", "200Gb/s"), 80, A100, A100),
    (GPU("A100-PCIe-80GB", "79.15GiB", "1940GB/s", *_AMPERE, "31GB/s"), 80, A100, A100),
    (GPU(H100, "79.18GiB", "3350GB/s", *_HOPPER), 80, H100, H100),
    (GPU("H100-PCIe", "79.18GiB", "2000GB/s", 51, 378, 756, 756, "63GB/s", "50Gb/s", 114), 80, H100, H100),
    (GPU("H100-NVL", "93GiB", "3900GB/s", 60, 417.5, 835, 835, "63GB/s", "50Gb/s", 132), 94, H100, H100),
    (GPU("H100-96GB-HBM2e", "95.04GiB", "2400GB/s", *_HOPPER), 96, H100, H100),
    (GPU(CAPPED_H100, "95.04GiB", "2400GB/s", *_HOPPER), 96, H100, H100),
    (GPU("H200-SXM", "139.7GiB", "4800GB/s", *_HOPPER), 141, "H200-SXM", H100),
    (GPU("B200", "178.35GiB", "8000GB/s", 80, 1125, 2250, 2250, "900GB/s", "400Gb/s", 148), 180, "B200", H100),
    (_GB200, 186, "B200", H100),
    (GPU("RTX-A6000", "47.53GiB", "768GB/s", 38.7, 77.4, 154.8, 154.8, "31GB/s", sms=84), 48, L40S, A100),
    (GPU("RTX-4090", "23.51GiB", "1008GB/s", 82.6, 82.6, 165.15, 165.15, "31GB/s", sms=128), 24, A100, A100),
    (GPU("RTX-5090", "31.34GiB", "1792GB/s", 104.8, 104.8, 209.5, 209.5, "63GB/s", sms=170), 32, A100, A100),
    (GPU("MI300X", "191.68GiB", "5300GB/s", 163.4, 653.7, 1300, 1300, "448GB/s", "400Gb/s", 304), 192, H100, A100),
)
# Their float8 rate is twice their 16-bit one.
_WITH_FP8 = re.compile(r"L4|H[12]00|G?B200|RTX-[45]090|MI300X")
_PLAIN_COPY = 0.93  # about the share of the bandwidth that a large one reaches
_BESIDE_FLASH3 = {"flex": 0.5}  # assumed
_OLDER_ON_BLACKWELL = 0.7  # assumed: those kernels' share of the peak, beside their share on Hopper
_RUNS_LIKE = {"H100-96GB-HBM2e": CAPPED_H100}  # its published runs are no faster
_OWN_LINKS: dict[str, dict[str, float]] = {
    "MI300X": {"peer_link": 64e9},
    "GB200": {"switch_efficiency": 423.16 * (1 + 1 / 72) / 900},  # from the GB/s of a published all-reduce on a rack
}
_ASSUMED: dict[str, dict[str, float]] = {
    "T4": {"clock": 0.7},  # it and the L4 are held to about 70 W
    "L4": {"clock": 0.85},
    "H100-PCIe": {"clock": 0.8},
    "H100-NVL": {"clock": 0.8},
    # These follow the best matmul rate that is published for them, over that of the GPU whose constants they use.
    "A100-PCIe-80GB": {"clock": 252.9 / 271.2},
    "GB200": {"clock": 1822 / 2500 / (1745 / 2250)},
    "MI300X": {"clock": 668.4 / 1300 / (794.5 / 989)},
}


def build(fitted: dict[str, Any]) -> dict[str, GPU]:
    """The catalogue with these fitted constants."""
    steps, catalogue = fitted["steps"], {}
    for gpu, _, matmuls_like, family in _ENTRIES:
        kernels = {"stream_efficiency": _PLAIN_COPY} | fitted["kernels"].get(matmuls_like, {})
        kernels |= fitted["others"].get("all", {})
        kernels |= fitted["others"].get(f"like {matmuls_like}", {})
        like = "B200" if matmuls_like == "B200" else family
        kernels |= steps.get("all", {}) | steps.get(f"like {like}", {})
        kernels |= _ASSUMED.get(gpu.name, {}) | steps.get(_RUNS_LIKE.get(gpu.name, gpu.name), {})
        rates = _attention_rates(fitted, A100 if gpu.name == "MI300X" else matmuls_like)
        links = fitted["links"].get("all", {}) | fitted["links"].get(family, {}) | _OWN_LINKS.get(gpu.name, {})
        links |= steps.get("links", {})
        evidence = {"matmul bfloat16": fitted["kernels"], "link": fitted["links"], "steps": steps}
        catalogue[gpu.name] = replace(
            gpu,
            fp8_tflops=2 * (gpu.fp16_tflops or 0) if _WITH_FP8.match(gpu.name) else None,
            kernels=Kernels(**kernels, attention=rates),
            links=Links(**links),
            measured=tuple(what for what, table in evidence.items() if gpu.name in table),
        )
    return catalogue


def _attention_rates(fitted: dict[str, Any], like: str) -> tuple[tuple[str, AttentionRate], ...]:
    """Those that were timed alone. On Hopper and Blackwell, whole steps place the others beside FlashAttention-3."""
    rates = {kernel: AttentionRate(**rate) for kernel, rate in fitted["attention"].get(like, {}).items()}
    if newest := rates.get("flash3"):
        older = AttentionRate(**fitted["attention"][A100]["flash2"])  # for how they vary with lengths and heads
        hopper = fitted["attention"][H100]["flash3"]["forward"] * _OLDER_ON_BLACKWELL
        for kernel, share in (_BESIDE_FLASH3 | fitted["steps"].get("beside flash3", {})).items():
            forward = share * (hopper if like == "B200" else newest.forward)
            rates.setdefault(kernel, (newest if kernel == "cudnn" else older)._replace(forward=forward))
    return tuple(sorted(rates.items()))


CATALOGUE = build(FITTED)
_USUAL = (H100, A100)  # what "h100" and "a100" mean
# Where a source does not say which H100 it used, the slowest with NVLink is the safe guess.
_ALIASES = {frozenset({"h100", "unspecified"}): CAPPED_H100}
_FILLER = {"nvidia", "tesla", "geforce", "amd", "instinct", "hbm3", "hbm3e", "oam", "vf", "nvl72"}


def _words(name: str) -> set[str]:
    name = re.sub(r"(\d) gb\b", r"\1gb", re.sub(r"sxm\d", "sxm", name.lower().replace("gib", "gb")))
    return set(re.findall(r"[a-z0-9]+", name.replace("rtx", "rtx "))) - _FILLER


def _model(name: str) -> str:
    """Such as "h100" or "4090". It is empty for "NVIDIA Graphics Device", as an early driver calls any GPU."""
    found = re.search(r"[a-z]*\d+[a-z]*", name.lower().replace("rtx", "rtx "))
    return found[0] if found else ""


def _fitting(name: str) -> list[str]:
    """The entries that a name may mean, the likeliest first."""
    wanted = _words(name)
    if alias := _ALIASES.get(frozenset(wanted)):
        return [alias]
    sold_as = {gpu.name: f"{gpu.name} {size}GB" for gpu, size, *_ in _ENTRIES}
    names = [entry for entry, full in sold_as.items() if wanted <= _words(full) and _model(entry) in wanted]
    return sorted(names, key=lambda entry: entry not in _USUAL)


def find_gpu(gpu: object) -> GPU:
    """A catalogue entry from its name in any case, a short name, or the name that nvidia-smi prints."""
    if isinstance(gpu, GPU):
        return gpu
    if not (names := _fitting(gpu) if isinstance(gpu, str) else []):
        raise ExplorerError(
            f"the GPU {shown(gpu)} is not in the catalogue. Nearest: {nearest(gpu, CATALOGUE)}. For any other, pass "
            "explorer.GPU(name, memory, memory_bandwidth, fp32_tflops, ...), or the file that calibrate() wrote."
        )
    return CATALOGUE[names[0]]


def is_other_gpu(gpu: GPU, printed: str) -> bool:
    """Whether a name that a driver printed can't be this GPU's. Where either names no model, it may be."""
    name = gpu.name.removesuffix(" (calibrated)")
    if not _model(printed) or not _model(name):
        return False
    if ours := _fitting(name):
        return ours[0] not in _fitting(printed)
    return _model(printed) != _model(name)
