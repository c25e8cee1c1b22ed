"""The migration of a plan from version 1, which tagged records with class names and wrote named tuples as arrays.

It describes files that exist, so it never changes, and it uses nothing of today's classes.
"""

import re
from collections import defaultdict
from typing import Any

from explorer.formats import Document

_REWRITES = """
    fused_linear fused_matmul fused_attention fused_dropout fused_norms torch_decomposition filled copy to_copy split
    unbind cat as_strided mean matmul grouped_matmul embedding embedding_backward convolution_backward nll_loss
    nll_loss_backward masked_assignment assertion
""".split()
_NOTES = {
    "batch_mixed": r"The batch can't stay split",
    "batch_too_small": r"The batch is too small",
    "budget_over_gpu": r"The budget is more than",
    "communication_bound": r"The GPUs wait for communication",
    "experts_not_searched": r"Expert parallelism is not searched",
    "gpu_unmeasured": r"No measurement of the",
    "host_bound": r"The kernels are so small",
    "kernels_extrapolated": r"Extrapolated, with no measurement",
    "link_extrapolated": r"Collectives inside a node",
    "network_assumed": r"The network is assumed",
    "nothing_split": r"No module can be split",
    "output_gathered": r"The output features of",
    "scale_extrapolated": r"The largest measurement",
    "tensor_parallel_unchecked": r"The graph came from a file",
    "tf32_no_effect": r"tf32 changes nothing",
    "unaligned_matmul": r"Some large matmuls",
    "slow_dtype": r"The .* has no fast b?float16, so",
    "unknown_op": r"\S+ at .* has no sharding rule",
}


def to_version_2(document: Document) -> Document:
    """Version 2 also has the decisions, the capture's rewrites, and a code for each note."""
    plan = untagged(document["plan"])
    programs = [_program(program) for program in plan["programs"]]
    request = untagged(plan["request"])
    request |= {"recipe": _recipe(request["recipe"]), "pins": _pairs(request["pins"], _pairs)}
    plan |= {
        "graph": _graph(plan["graph"]),
        "cluster": _cluster(plan["cluster"]),
        "settings": untagged(plan["settings"]),
        "request": request,
        "programs": programs,
        "notes": [{"text": text, "code": _code(text)} for text in plan["notes"]],
        "recipe": _recipe(plan["recipe"]),
        "decisions": _decisions(programs[0]),
    }
    return document | {"plan": plan}


def untagged(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != "type"}


def named(keys: str, array: list[Any]) -> dict[str, Any]:
    return dict(zip(keys.split(), array, strict=True))


def _pairs(table: Any, value: Any = lambda item: item, key: type = str) -> list[list[Any]]:
    return [[key(name), value(item)] for name, item in dict(table).items()]


def _code(note: str) -> str:
    return next((code for code, start in _NOTES.items() if re.match(start, note, re.DOTALL)), "other")


def _recipe(recipe: Any) -> Any:
    if not isinstance(recipe, dict):
        return recipe
    styles = recipe["tensor_parallel"]
    return untagged(recipe) | {"tensor_parallel": None if styles is None else _pairs(styles)}


def _cluster(cluster: dict[str, Any]) -> dict[str, Any]:
    gpu = untagged(cluster["gpu"])
    timings = [untagged(each) | {"span": named("ranks nodes", each["span"])} for each in gpu["timings"]]
    gpu |= {"kernels": untagged(gpu["kernels"]), "links": untagged(gpu["links"]), "timings": timings}
    return untagged(cluster) | {"gpu": gpu, "mesh": _pairs(cluster["mesh"])}


def _argument(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_argument, arg))
    if isinstance(arg, dict):
        return {arg["type"].lower(): arg[{"Operand": "index", "Symbol": "name"}.get(arg["type"], "value")]}
    return {"float": arg} if isinstance(arg, float) else arg


def _node(node: dict[str, Any]) -> dict[str, Any]:
    node = untagged(node)
    del node["id"]
    return node | {
        "args": _pairs(node["args"], _argument),
        "inputs": [value["id"] for value in node["inputs"]],
        "outputs": list(map(untagged, node["outputs"])),
    }


def _module(module: dict[str, Any]) -> dict[str, Any]:
    keys = "start stop positional inputs returned outputs writes_input overwritten"
    calls = (named(keys, call) for call in module["calls"])
    return untagged(module) | {
        "calls": [call | {"inputs": _pairs(call["inputs"]), "outputs": _pairs(call["outputs"])} for call in calls]
    }


def _graph(graph: dict[str, Any]) -> dict[str, Any]:
    return untagged(graph) | {
        "nodes": list(map(_node, graph["nodes"])),
        "parameters": _pairs(graph["parameters"], untagged),
        "inputs": _pairs(graph["inputs"], untagged),
        "constants": _pairs(graph["constants"], key=int),
        "call": untagged(graph["call"]) | {"arguments": _pairs(graph["call"]["arguments"]), "rewrites": _REWRITES},
        "modules": _pairs(graph["modules"], _module),
    }


def _layout(layout: list[Any]) -> dict[str, Any]:
    return named("dims units partial", layout)


def _fields(instruction: dict[str, Any]) -> dict[str, Any]:
    fields = untagged(instruction)
    if "tasks" in fields:
        fields["tasks"] = [named("kind time link axes nbytes", task) for task in fields["tasks"]]
    if instruction["type"] == "Convert":
        fields["steps"] = [
            {"kind": kind, "axes": axes, "before": _layout(before), "after": _layout(after)}
            for kind, axes, before, after in fields["steps"]
        ]
        if riders := fields.pop("riders"):
            fields["coalesced"] = list(map(_fields, riders))
    return fields


def _program(program: dict[str, Any]) -> dict[str, Any]:
    buffers = (named("value layout nbytes kind", buffer) for buffer in program["buffers"])
    return untagged(program) | {
        "buffers": [buffer | {"layout": _layout(buffer["layout"])} for buffer in buffers],
        "sources": _pairs(program["sources"], key=int),
        **{
            section: [{"do": item["type"].lower()} | _fields(item) for item in program[section]]
            for section in ("forward", "backward", "optimizer")
        },
    }


def _decisions(program: dict[str, Any]) -> list[dict[str, Any]]:
    """Read back from the program, which version 1 had in their place. Nodes that were decided alike share a block."""
    forward, backward = program["forward"], program["backward"]
    converts = [item for item in forward if item["do"] == "convert"]
    copies = {part["target"] for item in converts for part in (item, *item.get("coalesced", ()))}
    kept = copies.intersection(buffer for item in backward if item["do"] == "compute" for buffer in item["inputs"])
    recomputed = {item["node"] for item in backward if item["do"] == "compute" and item["recomputed"]}
    runs: dict[int, tuple[list[int], list[int], list[int], bool]]
    runs = {node: ([], [buffer], [], False) for node, buffer in program["sources"]}
    for section in (forward, backward):
        for item in section:
            if item["do"] == "compute":
                runs.setdefault(item["node"], (item["inputs"], item["outputs"], item["exchange"], section is forward))
            elif item["do"] == "store":
                runs.setdefault(item["node"], ([item["buffer"]], [], [], False))
    decisions: dict[str, dict[str, Any]] = {}
    repeats: dict[str, list[list[int]]] = defaultdict(list)
    for node, (inputs, outputs, exchange, may_keep) in runs.items():
        read, made = ([program["buffers"][buffer]["layout"] for buffer in side] for side in (inputs, outputs))
        decision = {
            "strategy": {"inputs": read, "outputs": made, "exchange": exchange},
            "recomputed": node in recomputed,
            "kept": [position for position, buffer in enumerate(inputs) if may_keep and buffer in kept],
        }
        decisions[key := repr(decision)] = decision
        repeats[key].append([node])
    return [{"nodes": [decision], "repeats": repeats[key]} for key, decision in decisions.items()]
