"""Where a predicted step has no measurement behind it."""

from collections import defaultdict

from explorer.graph import Graph
from explorer.hardware.cluster import Cluster
from explorer.hardware.compute import kernel_time
from explorer.hardware.host import host_wait, whole_work
from explorer.hardware.published import PUBLISHED
from explorer.hardware.work import Work
from explorer.notes import Note

_NOTABLE = 0.05  # of the compute
_HOST_BOUND = 0.2
_ALIGNMENT = 8  # elements of a 16-bit row, for cuBLAS's fastest kernels


def extrapolations(graph: Graph, cluster: Cluster, stages: int = 1) -> list[Note]:
    """A sentence for each thing in this prediction that was not measured. `stages` is a pipeline's ranks."""
    return [*_about_kernels(graph, cluster, cluster.n_gpus // stages), *_about_links(cluster)]


def _about_kernels(graph: Graph, cluster: Cluster, sharers: int) -> list[Note]:
    gpu, notes = cluster.gpu, []
    times: dict[str, float] = defaultdict(float)
    ragged = 0.0
    for work, count in whole_work(graph, False)[0].items():
        time = count * kernel_time(gpu, work, False)
        times[f"{_family(work)} {work.dtype}" if work.flops else ""] += time
        if work.kind == "matmul" and "16" in work.dtype and any(size % _ALIGNMENT for size in work.widths):
            ragged += time
    notable = _NOTABLE * sum(times.values())
    known = {"", *gpu.measured}
    if "steps" in known:  # the published steps are of transformers in bfloat16
        known |= {"matmul bfloat16", "attention bfloat16"}
    if any("experts" in run.traits and run.gpu == gpu.name for run in PUBLISHED):
        known.add("expert_matmul bfloat16")
    unmeasured = [" in ".join(key.rsplit(" ", 1)) for key, t in times.items() if key not in known and t > notable]
    if not any(what == "steps" or what.startswith("matmul") for what in known):
        notes.append(
            Note(
                f"No measurement of the {gpu.name} is behind this prediction: it is extrapolated from its peak rates "
                "and from other GPUs. Run `python -m explorer calibrate` on one.",
                "gpu_unmeasured",
            )
        )
    elif unmeasured:
        notes.append(
            Note(
                f"Extrapolated, with no measurement on the {gpu.name} behind it: {', '.join(unmeasured)}. "
                "`python -m explorer calibrate` measures the common ops.",
                "kernels_extrapolated",
            )
        )
    if ragged > notable and not gpu.synchronous:
        notes.append(
            Note(
                f"Some large matmuls have a width that is not a multiple of {_ALIGNMENT}, such as an odd vocabulary. "
                "No such shape was measured, and they may run much slower than predicted. Pad that dim.",
                "unaligned_matmul",
            )
        )
    if "calibration" not in known and host_wait(graph, gpu, sharers, False).share > _HOST_BOUND:
        notes.append(
            Note(
                "The kernels are so small that the host's launch rate limits an eager step. That rate is assumed: "
                f"{gpu.kernels.host * 1e6:g} µs an op.",
                "host_bound",
            )
        )
    return notes


def _family(work: Work) -> str:
    return work.kind if work.kind != "matmul" or work.op == "matmul" else work.op


def _about_links(cluster: Cluster) -> list[Note]:
    gpu, notes = cluster.gpu, [Note(doubt, "link_extrapolated") for doubt in cluster.doubts]
    if cluster.network_is_assumed:
        rate = cluster.node_network * 8e-9
        notes.append(
            Note(
                f"The network is assumed to be {rate:g} Gb/s per node. Pass Cluster(..., network=) to set yours.",
                "network_assumed",
            )
        )
    measured = {"link", "steps"} & set(gpu.measured) and cluster.link in (None, gpu.link)
    if min(cluster.n_gpus, cluster.linked_gpus) > 1 and not measured:
        where = f"rack of {cluster.linked_gpus} GPUs" if cluster.linked_gpus > cluster.gpus_per_node else "node"
        notes.append(
            Note(
                f"Collectives inside a {where} are extrapolated to a link of {(cluster.link or gpu.link) / 1e9:.3g} "
                "GB/s, with no measurement behind it. Pass Cluster(..., nccl_tests=) to use yours.",
                "link_extrapolated",
            )
        )
    most = max([*(run.gpus for run in PUBLISHED), *(timings.span.ranks for timings in gpu.timings)])
    if cluster.n_gpus > most:
        notes.append(
            Note(
                f"The largest measurement behind this prediction has {most:,} GPUs, so {cluster.n_gpus:,} is "
                "extrapolated. Congestion and stragglers, which grow with scale, are not priced.",
                "scale_extrapolated",
            )
        )
    return notes
