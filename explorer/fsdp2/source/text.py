"""The pieces of generated source: literals that keep a name as text, loops over blocks, and fixed helpers."""

import itertools
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence

from explorer.graph.module_tree import enclosing
from explorer.units import format_bytes, format_time

Lines = list[str]
PATTERN = '".".join("*" if part.isdigit() else part for part in name.split("."))'  # for names that differ in numbers

# Each name that generated code may use, and where it is from.
IMPORTS = {
    "contextlib": ("contextmanager",),
    "torch.distributed._composable.replicate": ("replicate",),
    "torch.distributed.device_mesh": ("DeviceMesh",),
    "torch.distributed.fsdp": ("CPUOffloadPolicy", "MixedPrecisionPolicy", "fully_shard"),
    "torch.distributed.tensor": ("DTensor", "Partial", "Replicate", "Shard", "distribute_module", "distribute_tensor"),
    "torch.distributed.tensor.parallel": (
        "ColwiseParallel",
        "PrepareModuleInput",
        "PrepareModuleOutput",
        "RowwiseParallel",
        "SequenceParallel",
        "loss_parallel",
        "parallelize_module",
    ),
    "torch.utils._pytree": ("tree_map_only",),
    "torch.utils.checkpoint": ("CheckpointPolicy", "checkpoint", "create_selective_checkpoint_contexts"),
    "torchao.float8": ("Float8LinearConfig", "convert_to_float8_training"),
}

HELPERS = {
    "split_layer": '''
def split_layer(layer, mesh, placements, takes, gives, given=None):
    """As ColwiseParallel and RowwiseParallel, for a layer that is not an nn.Linear."""
    for name, weight in list(layer.named_parameters()):
        split = distribute_tensor(weight, mesh, [placements[name]])
        layer.register_parameter(name, torch.nn.Parameter(split, weight.requires_grad))

    def enter(layer, args, mesh):
        x = args[0] if isinstance(args[0], DTensor) else DTensor.from_local(args[0], mesh, [given or takes])
        return x.redistribute(placements=[takes])

    def leave(layer, y, mesh):
        return y.redistribute(placements=[gives]).to_local()

    distribute_module(layer, mesh, input_fn=enter, output_fn=leave)
''',
    "plain_loss": '''
def plain_loss(model, args, output):
    """Return the loss as an ordinary tensor. The logits stay a DTensor."""
    return tree_map_only(DTensor, lambda x: x if x.ndim else x.full_tensor(), output)
''',
    "recompute": '''
def recompute(module, **options):
    """Run the module's forward again in the backward. Its parameters keep their names."""
    forward = module.forward

    def checkpointed(*args, **kwargs):
        return checkpoint(lambda args, kwargs: forward(*args, **kwargs), args, kwargs, use_reentrant=False, **options)

    module.forward = checkpointed
''',
    "selective": '''
def selective():
    """Keep attention and every second matmul, and recompute the rest."""
    matmuls = [0, 0]  # in the forward, and when it runs again

    def policy(context, op, *args, **kwargs):
        name = op.__name__.partition(".")[0]
        keep = name.startswith("_scaled_dot_product")
        if name in ("mm", "_scaled_mm", "addmm", "bmm", "baddbmm", "convolution"):
            matmuls[context.is_recompute] += 1
            keep = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
''',
    "watch_counts": '''
def watch_counts(model, mesh, *counters, steps=100):
    """Warn if the ranks' losses are means over different counts, as with padding. It looks at the first steps."""
    forward = model.forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    names = forward.__code__.co_varnames[1 : forward.__code__.co_argcount]

    def hook(model, args, kwargs):
        nonlocal steps
        if steps and model.training and torch.is_grad_enabled():
            steps, counts = steps - 1, []
            for name, count in counters:
                x = {"args": args, **dict(zip(names, args)), **kwargs}
                for key in name.split("."):
                    x = {str(i): part for i, part in enumerate(x)} if type(x) in (list, tuple) else x
                    x = x.get(key) if hasattr(x, "get") else getattr(x, key, None)
                counts.append(float(count(x)) if torch.is_tensor(x) else 0.0)
            counts = torch.tensor(counts, dtype=torch.float32, device=mesh.device_type)
            torch.distributed.all_reduce(ends := torch.stack([counts, -counts]), torch.distributed.ReduceOp.MAX)
            if (ends[0] != -ends[1]).any():
                steps = 0
                print(
                    "Warning: the ranks' losses are means over different counts. For the whole batch's gradients, "
                    "multiply each rank's loss by its count over the mean of all ranks' counts."
                )

    model.register_forward_pre_hook(hook, with_kwargs=True)
''',
    "sync_batch_norms": '''
def sync_batch_norms(model, mesh):
    """Give batch norm the statistics of the whole batch. SyncBatchNorm needs GPUs, so CPUs gather the batch."""
    split, partial = [Shard(0)] * mesh.ndim, [Partial()] * mesh.ndim

    def gather(norm, args):
        if norm.training or norm.running_mean is None:
            return DTensor.from_local(args[0].contiguous(), mesh, split).full_tensor(grad_placements=partial)

    def keep_own(norm, args, y):
        if norm.training or norm.running_mean is None:
            for axis in range(mesh.ndim):
                y = y.chunk(mesh.size(axis))[mesh.get_local_rank(axis)]
            return y.clone()

    for parent in list(model.modules()):
        for name, norm in list(parent.named_children()):
            if type(norm).forward is torch.nn.BatchNorm2d.forward:  # and 1d and 3d, but no subclass that does more
                if mesh.device_type != "cpu":
                    setattr(parent, name, torch.nn.SyncBatchNorm.convert_sync_batchnorm(norm))
                elif gather not in norm._forward_pre_hooks.values():
                    norm.register_forward_pre_hook(gather)
                    norm.register_forward_hook(keep_own)
''',
    "check_result": '''
def check_result(module, args, result):
    """FSDP starts a unit's backward from the tensors that it finds in the result."""
    if not isinstance(result, (torch.Tensor, dict, list, tuple)) and not hasattr(result, "__dataclass_fields__"):
        raise TypeError(f"FSDP can't find the tensors in a {type(result).__name__}. Return a tuple, dict or dataclass.")
''',
    "add_no_sync": '''
def add_no_sync(model, set_last_micro_step):
    """As DDP's no_sync(): run the forward and backward of each micro-batch but a step's last inside it."""
    depth = 0

    @contextmanager
    def no_sync():
        nonlocal depth
        depth += 1
        set_last_micro_step(False)
        try:
            yield
        finally:
            depth -= 1
            set_last_micro_step(depth == 0)

    model.no_sync = no_sync
''',
    "reduce_over": '''
def reduce_over(groups, divisor):
    """A hook for the gradient of a scalar parameter, which FSDP can't hold."""

    def hook(gradient):
        gradient = gradient / divisor
        for group in groups:
            torch.distributed.all_reduce(gradient, group=group)
        return gradient

    return hook
''',
}


def text(name: str) -> str:
    """A string literal in ASCII. Every name from a model or a mesh goes through here, in comments too."""
    literal = ascii(name)
    return f'"{literal[1:-1]}"' if '"' not in name and "'" not in name else literal


def pattern_of(name: str) -> str:
    """As `PATTERN` gives it in the generated source."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def tuple_of(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def dict_of(items: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{text(key)}: {value}" for key, value in items.items()) + "}"


def call(function: str, *arguments: str, **keywords: str | None) -> Lines:
    return wrapped(108, function, arguments, keywords)


def wrapped(width: int, function: str, arguments: Sequence[str], keywords: Mapping[str, str | None]) -> Lines:
    """A call, on one line if it fits there. A keyword that is None is left out."""
    parts = [*arguments, *(f"{key}={value}" for key, value in keywords.items() if value is not None)]
    line = f"{function}({', '.join(parts)})"
    return [line] if len(line) <= width else [f"{function}(", *(f"    {part}," for part in parts), ")"]


def indented(lines: Iterable[str]) -> Lines:
    return [f"    {line}" if line else "" for line in lines]


def submodule(parent: str, path: str) -> str:
    return f"{parent}.get_submodule({text(path)})" if path else parent


def by_block(paths: Iterable[str], blocks: Collection[str]) -> dict[str, dict[str, str]]:
    """For each block, and "" for the rest of the model: the paths in it, each to its path from there."""
    inside: dict[str, dict[str, str]] = {}
    for path in paths:
        block = enclosing(path, blocks) or ""
        inside.setdefault(block, {})[path] = path[len(block) + bool(block) :]
    return inside


def loops(bodies: Mapping[str, Lines]) -> Lines:
    """Blocks that follow each other, and get the same lines on `block`, share a loop. The lines for "" come last."""
    lines: Lines = []
    blocks = [block for block in bodies if block]
    for (parent, body), run in itertools.groupby(blocks, lambda block: (block.rpartition(".")[0], bodies[block])):
        paths = list(run)
        if len(paths) == 1:
            lines += [f"block = {submodule('model', paths[0])}", *body]
        else:
            lines += [*_loop_header(parent, paths), *indented(body)]
    return lines + bodies.get("", [])


def _loop_header(parent: str, paths: Sequence[str]) -> Lines:
    names = [path.rpartition(".")[2] for path in paths]
    if not all(name.isascii() and name.isdigit() and str(int(name)) == name for name in names):
        return [f"for block in map(model.get_submodule, {tuple_of(map(text, paths))}):"]
    numbers = [int(name) for name in names]
    span = range(numbers[0], numbers[-1] + 1, max(numbers[1] - numbers[0], 1))
    bounds = [span.start, span.stop, span.step][span.start == 0 and span.step == 1 : 2 + (span.step > 1)]
    indices = f"range({', '.join(map(str, bounds))})" if list(span) == numbers else str(tuple(numbers))
    template = parent.replace("{", "{{").replace("}", "}}") + "." * bool(parent) + "{index}"
    return [f"for index in {indices}:", f"    block = model.get_submodule(f{text(template)})"]


def prediction(time: float, peak: int, joint: str = ", ") -> str:
    return f"{format_time(time).replace('µ', 'u')} a step{joint}{format_bytes(peak)} at the peak"


def escaped(remark: str) -> str:
    """On one line and in ASCII, so that a user's text stays inside a comment."""
    return ascii(remark)[1:-1].replace("\\'", "'")


def comments(remarks: Iterable[str]) -> Lines:
    return [f"# {line}" for remark in remarks for line in textwrap.wrap(remark, 116)]
