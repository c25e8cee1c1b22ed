"""What the graph remembers of the model's modules. Stock PyTorch shards, splits and checkpoints by module."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class ModuleCall(NamedTuple):
    """One forward of a module. It made the values whose ids run from `start` to just before `stop`.

    Attributes:
        positional: How many arguments were passed by position.
        inputs: The value of each tensor argument, by its position as text or by its keyword.
        returned: The length of the tuple that it returned. A bare tensor counts as 0, and anything else as -1.
        outputs: The value of each tensor that it returned, by its position as text.
        writes_input: Whether it changed an argument in place.
        overwritten: Whether a tensor that it returned was changed in place afterwards.
    """

    start: int
    stop: int
    positional: int
    inputs: dict[str, int]
    returned: int
    outputs: dict[str, int]
    writes_input: bool
    overwritten: bool


@dataclass(frozen=True, slots=True)
class Module:
    """One module of the model.

    `kind` is its class's name. `caches` says that its config has `use_cache` on, as a transformers model's may.
    """

    kind: str
    base: Literal["", "linear", "embedding", "container"]
    caches: bool
    calls: tuple[ModuleCall, ...]


class Resize(NamedTuple):
    """Make a module's argument or result `ranks` times as long on `dim`, or that many times shorter."""

    module: str
    side: Literal["input", "output"]
    slot: str
    dim: int
    ranks: int
    longer: bool
