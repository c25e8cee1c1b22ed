"""A GPU's rates."""

from dataclasses import dataclass

from explorer.errors import positive_float, positive_int
from explorer.hardware.constants import Kernels, Links
from explorer.hardware.timings import Timings
from explorer.units import parse_bandwidth, parse_bytes

_MAX_MEMORY = 2**62
FP8 = "float8_e4m3fn"  # in a price it stands for every float8 type


@dataclass(frozen=True, init=False)
class GPU:
    """Dense peak rates of one GPU. A rate of None means that the GPU has no fast path for that type.

    Attributes:
        memory: The bytes that the driver gives torch, which are fewer than it is sold with.
        fp8_tflops: For float8 matmuls. Without it, `fp8=True` changes nothing.
        link: What it can send to all the others in its node together.
        network: Its usual share of the node's network.
        sms: Its streaming multiprocessors, each of which works on one tile of a matmul at a time.
        gpus_per_rack: Where the link goes beyond a node, as a GB200's does, how many GPUs it joins.
        measured: What was measured: "steps", "link", "network", "calibration", or a kind of op and a dtype.
        corrections: From a calibration, the measured time of a kind of kernel over the model's.
        stream_times: From a calibration, the seconds that a plain kernel takes to move so many bytes.
        timings: The user's own times of collectives.
        synchronous: The host waits for each op, as on a CPU.

    Example:
        >>> import explorer
        >>> gpu = explorer.GPU("mine", "48GiB", "900GB/s", fp32_tflops=40, bf16_tflops=300)
        >>> print(explorer.Cluster(gpu, {"dp": 4}))
        4 × mine (dp=4)
    """

    name: str
    memory: int
    memory_bandwidth: float
    fp32_tflops: float
    tf32_tflops: float | None
    fp16_tflops: float | None
    bf16_tflops: float | None
    fp8_tflops: float | None
    link: float
    network: float
    sms: int
    gpus_per_rack: int | None
    kernels: Kernels
    links: Links
    measured: tuple[str, ...]
    corrections: tuple[tuple[str, float], ...]
    stream_times: tuple[tuple[float, float], ...]
    timings: tuple[Timings, ...]
    synchronous: bool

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
        sms: int = 108,
        *,
        fp8_tflops: float | None = None,
        gpus_per_rack: int | None = None,
        kernels: Kernels | None = None,
        links: Links | None = None,
        measured: tuple[str, ...] = (),
        corrections: tuple[tuple[str, float], ...] = (),
        stream_times: tuple[tuple[float, float], ...] = (),
        timings: tuple[Timings, ...] = (),
        synchronous: bool = False,
    ) -> None:
        rates = {"fp32": fp32_tflops, "tf32": tf32_tflops, "fp16": fp16_tflops, "bf16": bf16_tflops, "fp8": fp8_tflops}
        for kind, rate in rates.items():
            name_of_rate, given = f"{kind}_tflops", rate is not None or kind == "fp32"
            vars(self)[name_of_rate] = positive_float(name_of_rate, rate, "TFLOP/s", most=1e12) if given else None
        vars(self).update(
            name=str(name),
            memory=positive_int("memory, in bytes,", parse_bytes("memory", memory), most=_MAX_MEMORY),
            memory_bandwidth=parse_bandwidth("memory_bandwidth", memory_bandwidth),
            link=parse_bandwidth("link", link),
            network=parse_bandwidth("network", network),
            sms=positive_int("sms", sms, most=2**20),
            gpus_per_rack=None if gpus_per_rack is None else positive_int("gpus_per_rack", gpus_per_rack, most=2**20),
            kernels=kernels or Kernels(),
            links=links or Links(),
            measured=tuple(measured),
            corrections=tuple(corrections),
            stream_times=tuple(stream_times),
            timings=tuple(timings),
            synchronous=synchronous,
        )

    def __hash__(self) -> int:
        """Cheap, since every cached price looks it up."""
        return hash((self.name, self.fp32_tflops, self.kernels.efficiency))

    def __repr__(self) -> str:
        rates = ", ".join(f"{name}={rate:g}" for name, rate in vars(self).items() if name.endswith("tflops") and rate)
        return f"GPU({self.name!r}, memory={self.memory}, memory_bandwidth={self.memory_bandwidth:g}, {rates})"

    def peak_flops(self, dtype: str, tf32: bool) -> float:
        """For matmuls, convolutions and attention, in FLOP/s."""
        fast = {
            "bfloat16": self.bf16_tflops,
            "float16": self.fp16_tflops,
            FP8: self.fp8_tflops,
            "float32": self.tf32_tflops if tf32 else None,
        }
        return 1e12 * (fast.get(dtype) or self.fp32_tflops / (2 if dtype == "float64" else 1))


def precision(dtype: str, tf32: bool) -> str:
    """The name under which a dtype's measurements are kept."""
    return "tf32" if tf32 and dtype == "float32" else dtype
