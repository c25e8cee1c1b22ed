"""`Recipe`, what it is worked out to, and the search for stock PyTorch."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

import explorer
from explorer import ExplorerError, Recipe
from tests.helpers import Step, h100s, least_memory
from tests.stock_models import build

LAYERS = 4
CLUSTER = h100s(2, 2)


def graph_of(name, **changes):
    model, batch = build(name, **changes)
    return explorer.capture(model, (), batch)


@pytest.fixture(scope="module")
def llama():
    return graph_of("llama")


@pytest.fixture(scope="module")
def large():
    from transformers import LlamaConfig

    config = LlamaConfig(num_hidden_layers=LAYERS, hidden_size=2048, intermediate_size=8192, vocab_size=8192)
    return explorer.capture_hf(config, batch_size=16, seq_len=2048, compute_dtype="bf16")


def styles_of(graph, cluster=CLUSTER):
    recipe = explorer.solve(graph, cluster, recipe="fsdp+tp").recipe
    return {name.rpartition("*.")[2]: style for name, style in recipe.tensor_parallel.items()}


def test_a_named_recipe_is_a_recipe(llama):
    by_hand = Recipe(units="LlamaDecoderLayer", replicate="dp", checkpoint="model.layers.*")
    named = explorer.solve(llama, CLUSTER, recipe="hsdp", recompute="full")
    assert explorer.solve(llama, CLUSTER, recipe=by_hand).program == named.program
    assert explorer.solve(llama, CLUSTER, recipe=named.recipe).program == named.program
    assert named.recipe.units == named.recipe.checkpoint == ("model.layers.*",)


def test_each_unit_has_one_collective_for_each_use(llama):
    def counts(**recipe):
        table = explorer.solve(llama, h100s(4), recipe=Recipe(**recipe)).collectives()
        return dict(table[table.bytes > 4].kind.value_counts())

    assert counts() == {"all_gather": 2 * LAYERS + 1, "reduce_scatter": LAYERS + 1}
    assert counts(reshard_after_forward=False) == {"all_gather": LAYERS + 1, "reduce_scatter": LAYERS + 1}
    assert counts(reshard_after_forward="model.layers.0")["all_gather"] == LAYERS + 2
    assert counts(units=()) == {"all_gather": 1, "reduce_scatter": 1}


def test_prefetch_hides_the_gathers(large):
    plan = explorer.solve(large, h100s(8), recipe="fsdp")
    assert plan.exposed_comm_time < 0.25 * plan.collectives().time.sum()


def test_ddp_holds_its_buckets_from_the_start(llama):
    assert explorer.solve(llama, CLUSTER, recipe="ddp").memory().gradients.iloc[0] == 4 * llama.n_parameters


def test_layers_are_split_only_where_their_code_runs_on_shards(llama):
    assert styles_of(llama)["self_attn.q_proj"] == "column" and styles_of(llama)["input_layernorm"] == "sequence"
    assert styles_of(llama, h100s(1, 4))["self_attn.q_proj"] == "column_gathered"  # two key-value heads
    plain = styles_of(graph_of("plain"))
    assert (plain["attention.q"], plain["mlp.0"]) == ("column_gathered", "column")
    gpt2 = styles_of(graph_of("gpt2"))
    assert (gpt2["attn.c_attn"], gpt2["mlp.c_fc"]) == ("column_gathered", "column")
    # nn.MultiheadAttention reads its output layer's weight, and never calls the layer.
    assert styles_of(graph_of("encoder")) == {"linear1": "column", "linear2": "row"}


def test_a_scale_taken_from_a_split_dim_is_noticed():
    def step(m, x, scale):
        hidden = m.up(x)
        return m.down(hidden * scale(hidden)).mean()

    for scale, style in ((lambda h: h.shape[-1] ** -0.5, "column_gathered"), (lambda h: 0.125, "column")):
        model = Step(step, up=nn.Linear(16, 64), down=nn.Linear(64, 16))
        assert styles_of(explorer.capture(model, (torch.randn(8, 16), scale)))["up"] == style


def test_a_whole_weight_among_split_features_gets_its_whole_gradient():
    def step(m, x, per_head):
        return m.down(per_head(m, m.up(x).view(len(x), -1, 16)).flatten(1)).mean()

    def plan(per_head):
        parts = {"norm": nn.LayerNorm(16), "gain": nn.Parameter(torch.ones(16))}
        model = Step(step, up=nn.Linear(16, 64), down=nn.Linear(64, 16), **parts)
        return explorer.solve(explorer.capture(model, (torch.randn(8, 16), per_head)), CLUSTER, recipe="fsdp+tp")

    assert '"norm": SequenceParallel(sequence_dim=1' in plan(lambda m, heads: m.norm(heads)).to_torch()
    assert plan(lambda m, heads: m.gain * heads).recipe.tensor_parallel["up"] == "column_gathered"


def test_the_probe_leaves_the_model_alone_and_outlives_changes_to_it():
    model, batch = build("plain")
    graph, loss = explorer.capture(model, (), batch), model(**batch)
    model.body[0].mlp, mlp = None, model.body[0].mlp
    assert styles_of(graph)["mlp.0"] == "column"
    model.body[0].mlp = mlp
    assert model(**batch) == loss


def test_a_scripts_own_styles_are_read(llama):
    styles = {
        "model.layers.*.mlp": PrepareModuleInput(),
        "*.gate_proj": ColwiseParallel(),
        "*.up_proj": "column",
        "*.down_proj": RowwiseParallel(),
        "*.q_proj": "column",
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    plan = explorer.solve(llama, CLUSTER, recipe=Recipe(tensor_axis="tp", tensor_parallel=styles))
    assert plan.recipe.tensor_parallel == {
        "model.layers.*.mlp.gate_proj": "column",
        "model.layers.*.mlp.up_proj": "column",
        "model.layers.*.mlp.down_proj": "row",
        "model.layers.*.self_attn.q_proj": "column_gathered",
        "lm_head": "column_gathered",
    }
    assert any("q_proj" in note and "k_proj" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"units": "model.layer.*"}, r"matches no module. Nearest: 'model.layers.\*'"),
        ({"units": "model.layers"}, "never called; its children are"),
        ({"units": 3}, "takes names"),
        ({"units": "lm_head", "reshard_after_forward": "model.norm"}, "not a unit"),
        ({"units": "*.mlp", "checkpoint": "model.layers.*"}, "inside the checkpointed"),
        ({"checkpoint": ["*.mlp", "model.layers.*"]}, "around it is already"),
        ({"replicate": "pp"}, "no axis 'pp'"),
        ({"replicate": "dp", "shard": "dp"}, "twice"),
        ({"shard": "dp"}, "no use for the axis 'tp'"),
        ({"tensor_parallel": {"lm_head": "column"}}, "Add tensor_axis"),
        ({"tensor_axis": "tp", "tensor_parallel": {"lm_head": "colwise"}}, "Use one of: 'column'"),
        ({"tensor_axis": "tp", "tensor_parallel": {"*.mlp": "row"}}, "not a plain linear layer"),
        ({"tensor_axis": "tp", "tensor_parallel": {"*.input_layernorm": "sequence"}}, "sequence can't be split"),
    ],
)
def test_a_wrong_recipe_is_explained(llama, recipe, message):
    with pytest.raises(ExplorerError, match=message):
        explorer.solve(llama, CLUSTER, recipe=Recipe(**recipe))


def test_a_tied_weight_stays_in_one_unit():
    with pytest.raises(ExplorerError, match="its weight is tied to"):
        explorer.solve(graph_of("llama", tie_word_embeddings=True), CLUSTER, recipe=Recipe(units="lm_head"))


def test_the_search_is_as_good_as_trying_everything(large):
    cluster = explorer.Cluster("h100", {"dp": 2, "tp": 4}, gpus_per_node=4, network="400Gb/s")
    blocks = [f"model.layers.{index}" for index in range(LAYERS)]
    axes = [{}, {"replicate": "dp"}, {"replicate": ("dp", "tp")}, {"tensor_axis": "tp"}]
    tried = [
        explorer.solve(large, cluster, recipe=Recipe(reshard_after_forward=reshards, **use, **{how: blocks[:count]}))
        for use, reshards, how, count in itertools.product(
            axes, (True, False), ("checkpoint", "selective_checkpoint"), range(LAYERS + 1)
        )
        if not use or count in (0, LAYERS)
    ]
    least, most = least_memory(large, cluster, target="fsdp2"), max(plan.peak_memory for plan in tried)
    assert least <= min(plan.peak_memory for plan in tried)
    with pytest.raises(explorer.InfeasibleError):
        explorer.solve(large, cluster, target="fsdp2", memory_budget=least - 1)
    for budget in (int(least + share * (most - least)) for share in (0, 0.1, 0.3, 0.6, 1)):
        plan = explorer.solve(large, cluster, target="fsdp2", memory_budget=budget)
        rivals = [other.step_time for other in tried if other.peak_memory <= budget]
        assert plan.peak_memory <= budget and plan.step_time <= 1.001 * min(rivals, default=plan.step_time)
        assert explorer.solve(large, cluster, recipe=plan.recipe).program == plan.program


def test_a_recipe_with_auto_gets_the_checkpoints_that_it_needs(large):
    none, full = (explorer.solve(large, h100s(8), recipe="fsdp", recompute=how) for how in ("none", "full"))
    budget = (none.peak_memory + full.peak_memory) // 2
    plan = explorer.solve(large, h100s(8), recipe="fsdp", recompute="auto", memory_budget=budget)
    assert plan.peak_memory <= budget and none.step_time < plan.step_time < full.step_time
    assert plan.placements == none.placements and plan.gap is None


def test_the_search_holds_pins_or_says_that_it_can_not(llama):
    plan = explorer.solve(llama, CLUSTER, target="fsdp2", pins={"*.down_proj.weight": {"tp": "S(1)"}})
    assert plan.recipe.tensor_parallel["model.layers.*.mlp.down_proj"] == "row"
    with pytest.raises(ExplorerError, match="no layout of stock PyTorch has the pins"):
        explorer.solve(llama, CLUSTER, target="fsdp2", pins={"*.up_proj.weight": {"tp": "S(1)"}})
