"""What many tests share: small models, tight budgets, and comparing a replay with one-device PyTorch."""

import copy
import importlib.util
import itertools
import math
import os
from functools import lru_cache, partial

import pytest
import torch
from torch import nn

import explorer
from explorer.plan.plan import Request
from explorer.program.arrange import arrange
from explorer.program.decisions import Decisions, fold
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.runtime.launch.spawn import on_ranks
from explorer.runtime.replay.measure import Job, measure
from explorer.solver.milp.space import space_of

TOLERANCE = 1e-4


class Step(nn.Module):
    """A function of a module, with the parts that it uses as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*widths, bias=False, device="meta"):
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after, bias=bias, device=device), nn.ReLU()]
    return Step(lambda m, x: m.net(x).sum(), net=nn.Sequential(*layers[:-1]))


def mlp_graph(batch, *widths, **options):
    return explorer.capture(mlp(*widths), (torch.empty(batch, widths[0], device="meta"),), **options)


def h100s(*sizes, **options):
    return explorer.Cluster("h100", dict(zip(("dp", "tp", "third"), sizes, strict=False)), **options)


def least_memory(graph, cluster, **options):
    with pytest.raises(explorer.InfeasibleError) as caught:
        explorer.solve(graph, cluster, memory_budget=1, **options)
    return caught.value.min_memory


def tight_plan(graph, cluster, slack=1.05, **options):
    return explorer.solve(graph, cluster, memory_budget=slack * least_memory(graph, cluster, **options), **options)


def search_and_budget(graph, cluster, **options):
    from explorer.solver.arguments import checked  # every pool of ranks imports this module, and needs no cvxpy
    from explorer.solver.searches import search_for
    from explorer.solver.solve import check_names

    settings, request = checked(graph, cluster, **check_names(options))
    return search_for(graph, cluster, settings, request), request.memory_budget


def milp_only(graph, cluster, **options):
    """The search's own best candidate. `solve` would return a recipe in its place, if that were faster."""
    search, budget = search_and_budget(graph, cluster, **options)
    return search.fastest(budget, math.inf)


def needs(available, what):
    """Skip where something is absent, except in CI, which must have it."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def has_module(name):
    return importlib.util.find_spec(name) is not None


def _measure_all(plans, device):
    return [measure(plan, Job("all_ranks", 1, True), device) for plan in plans]


def replay_all(plans):
    """Checked replays of many plans, on one pool of ranks."""
    (size,) = {plan.cluster.n_gpus for plan in plans}
    return on_ranks(partial(_measure_all, plans), "cpu", size, size, preload=[__name__])


def one_device(model, args, kwargs, loss_fn=None):
    """The loss, gradients and buffers that plain PyTorch gives."""
    model = copy.deepcopy(model)
    output = model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    loss = loss_fn(output) if loss_fn else getattr(output, "loss", output)
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss.item(), gradients, dict(model.named_buffers())


def error_against(expected, run):
    """The largest error of the loss and of any gradient. A gradient's is relative to its own largest entry, or to a
    thousandth of the largest of all."""
    loss, gradients, _ = expected
    assert run.gradients.keys() == gradients.keys()
    floor = max(gradient.abs().max() for gradient in gradients.values()) / 1000
    errors = [(run.gradients[name] - g).abs().max() / max(g.abs().max(), floor) for name, g in gradients.items()]
    return torch.tensor([abs(run.loss - loss) / max(abs(loss), 1), *errors]).max().item()


def assert_matches(expected, run, tolerance=TOLERANCE):
    assert error_against(expected, run) <= tolerance
    assert run.max_error <= tolerance  # on every rank, replicas too
    for name, buffer in run.buffers.items():
        torch.testing.assert_close(buffer, expected[2][name], rtol=1e-4, atol=1e-5)


def plan_of(graph, cluster, windows, decisions, settings=StepSettings(), budget=math.inf):  # noqa: B008
    program = arrange(lower(windows, decisions, Pricer(graph, cluster, settings)), budget)
    timed = simulate(program, settings.grad_accum)
    peak = sum(timed.peak.values())
    request = Request(peak, None, "auto", {}, True)
    return explorer.Plan(
        graph,
        cluster,
        settings,
        request,
        (program,),
        timed.step_time,
        timed.exposed_comm_time,
        peak,
        1.0,
        (),
        None,
        fold(graph, windows, decisions),
    )


@lru_cache(maxsize=2)
def _every_choice(graph, cluster):
    return space_of(graph, cluster, {}, "auto", True)


def random_decisions(graph, cluster, rng):
    """The windows, with any strategy for each node, any recomputation, and any copies kept."""
    space = _every_choice(graph, cluster)
    chosen = {node: s for options in space.options for node, s in rng.choice(options).strategies.items()}
    strategies = [chosen[node] for node in space.grouping.representative]
    recomputed = {node for node in space.recompute if rng.random() < 0.5}
    kept = {(value, window) for value in graph.producer for window in range(len(space.windows)) if rng.random() < 0.5}
    return space.windows, Decisions(strategies, recomputed, kept)


def random_plan(graph, cluster, rng, **settings):
    return plan_of(graph, cluster, *random_decisions(graph, cluster, rng), StepSettings(**settings))
