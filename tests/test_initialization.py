"""Models on the meta device: initialized shard by shard, or loaded from a checkpoint, and resumed."""

import math
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import explorer
from explorer import ExplorerError
from tests.architectures import CORE, small_call
from tests.helpers import Step, h100s, needs
from tests.training import assert_close, assert_same_state, assert_same_step, call, check_on, llama, tokens

pytestmark = pytest.mark.slow

CLUSTER = h100s(2, 2)
X = torch.linspace(-1, 1, 56).view(8, 7)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.empty(7), persistent=False)

    def init_weights(self):
        self.cache = torch.arange(7.0, device=self.cache.device).cos()


class EveryWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(8))
        self.layers[7].weight = self.layers[0].weight
        self.table = Table()
        self.register_buffer("alias", self.table.cache, persistent=False)
        self.register_buffer("norm", torch.empty(()))
        self.gate = nn.Parameter(torch.empty(7))
        self.scale = 1.0

    def init_weights(self):
        first, second, third, fourth, fifth, sixth, seventh, _ = self.layers
        nn.init.trunc_normal_(first.weight, std=0.5, a=-0.6, b=0.6)
        nn.init.orthogonal_(second.weight)
        nn.init.eye_(third.weight)
        fourth.weight = nn.Parameter(torch.randn(7, 7) / math.sqrt(7))
        fifth.weight.data = torch.rand(7, 7)
        rows = sixth.weight.data[2:5]
        sixth.weight.data.normal_()
        seventh.weight.copy_(first.weight.t() + second.weight)
        for layer in self.layers:
            layer.bias.data.uniform_(-1, 1)
        rows.zero_()  # a view that outlives its tensor's turn in memory
        self.gate.detach().numpy()[:] = range(7)
        self.table.init_weights()
        self.alias = self.table.cache
        self.norm.fill_(fourth.weight.norm())
        self.scale = fifth.weight.tolist()[6][6]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh() * self.alias + self.table.cache
        return (x * self.gate).square().mean() * self.norm * self.scale


def on_meta(make):
    with torch.device("meta"):
        return make()


def own_initialization(plan):
    reference = EveryWay()
    torch.manual_seed(0)
    with torch.no_grad():
        reference.init_weights()
    torch.manual_seed(dist.get_rank())
    model = explorer.parallelize(on_meta(EveryWay), plan)
    assert_same_state(model, reference)
    assert model.alias is model.table.cache and model.layers[7].weight is model.layers[0].weight
    assert_same_step(model, reference, lambda m: call(m.eval(), X))


def stock():
    net = nn.Sequential(nn.Linear(7, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    return Step(lambda m, x: m.net(x).square().mean(), net=net)


def constructors_defaults(plan):
    torch.manual_seed(1)
    reference = stock()
    torch.manual_seed(1)
    assert_same_state(explorer.parallelize(on_meta(stock), plan), reference)

    for assign in (False, True):
        model, storages, most = on_meta(stock), [], []

        def init_weights(model=model, assign=assign, storages=storages, most=most):
            for layer in model.net:
                if assign:
                    layer.weight = nn.Parameter(torch.randn(layer.weight.shape))
                layer.weight.normal_(generator=torch.Generator().manual_seed(dist.get_rank()))
                storages.append(weakref.ref(layer.weight.untyped_storage()))
                most.append(sum(storage().nbytes() > 0 for storage in storages))

        model.init_weights = init_weights
        weights = [layer.weight.full_tensor() for layer in explorer.parallelize(model, plan).net]
        assert max(most) == 2  # whole tensors at any time
        everyone = [None] * 4
        dist.all_gather_object(everyone, [weight.tolist() for weight in weights])
        assert everyone == [everyone[0]] * 4 and weights[0].unique().numel() == weights[0].numel()


def lost():
    return Step(lambda m, x: (x * m.gain).sum(), gain=nn.Parameter(torch.ones(7)))


def what_nothing_sets_is_named(plan):
    with pytest.raises(ExplorerError, match="nothing gives values to gain"):
        explorer.parallelize(on_meta(lost), plan)


def as_transformers_initializes(plan):
    reference = llama()
    for module in reference.modules():
        module._is_hf_initialized = False
    torch.manual_seed(5)
    reference.initialize_weights()
    model = llama("meta")
    torch.manual_seed(5)
    model = explorer.parallelize(model, plan)
    assert_same_state(model, reference)
    assert_same_step(model, reference, lambda m: call(m, **tokens(0)).loss)


def a_tied_embedding_keeps_its_padding_row(plan):
    model = explorer.parallelize(llama("meta", tie_word_embeddings=True, pad_token_id=3), plan)
    assert model.lm_head.weight.full_tensor().any(1).tolist() == [row != 3 for row in range(61)]


def loads_and_resumes(first, second, folder):
    reference = llama()
    model = explorer.parallelize(llama("meta"), first, checkpoint=folder / "many")
    assert_same_state(model, reference)

    def step(each, optimizer, seed):
        loss = call(each, **tokens(seed)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=1e-2) for each in (model, reference))
    for seed in range(2):
        assert_close(step(model, ours, seed), step(reference, theirs, seed))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, ours), strict=True)), checkpoint_id=folder / "dcp")

    resumed = explorer.parallelize(llama("meta"), second, checkpoint=folder / "dcp")
    assert [p.placements for p in resumed.parameters()] != [p.placements for p in model.parameters()]
    ours = torch.optim.AdamW(resumed.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(resumed, ours), strict=True))
    assert_close(call(resumed, **tokens(9)).loss, reference(**tokens(9)).loss)
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_state_dict(resumed, ours, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for seed in range(3):
        assert_close(step(resumed, ours, seed), step(reference, theirs, seed))


def transforms_and_fresh_layers(plan, folder):
    path, reference = folder / "odd.safetensors", llama()
    with pytest.raises(ExplorerError, match=r"(?s)embed_tokens.weight is \[61, 48\].*lm_head.weight is missing"):
        explorer.parallelize(llama("meta"), plan, checkpoint=path)
    with pytest.raises(ExplorerError, match="no file or folder"):  # on one rank only
        explorer.parallelize(llama("meta"), plan, checkpoint=folder / ("many" if dist.get_rank() else "typo"))
    transforms = {"*.embed_tokens.weight": [torch.t, torch.neg]}
    model = explorer.parallelize(llama("meta"), plan, checkpoint=path, transforms=transforms, fresh="lm_head.*")
    head = model.lm_head.weight.full_tensor().detach()
    assert head.std() == pytest.approx(0.02, rel=0.1) and not torch.equal(head, reference.lm_head.weight)
    reference.lm_head.weight.data = head
    assert_same_state(model, reference)


def test_models_on_meta(tmp_path):
    def plan(make, recipe):
        return explorer.solve(explorer.capture(on_meta(make), X), CLUSTER, recipe=recipe)

    llama().save_pretrained(tmp_path / "many", max_shard_size="20KB")
    state = llama().state_dict()
    state["model.embed_tokens.weight"] = -state["model.embed_tokens.weight"].t().contiguous()
    save_file({name: x for name, x in state.items() if "lm_head" not in name}, tmp_path / "odd.safetensors")
    graph = explorer.capture_hf(tmp_path / "many", batch_size=8, seq_len=10)
    tied = explorer.capture(llama("meta", tie_word_embeddings=True), (), tokens(0))
    first, second = (explorer.solve(graph, CLUSTER, recipe=recipe) for recipe in ("fsdp+tp", "hsdp"))
    check_on(
        4,
        partial(own_initialization, plan(EveryWay, "fsdp+tp")),
        partial(constructors_defaults, plan(stock, "hsdp")),
        partial(what_nothing_sets_is_named, plan(lost, "fsdp")),
        partial(as_transformers_initializes, first),
        partial(a_tied_embedding_keeps_its_padding_row, explorer.solve(tied, CLUSTER, recipe="fsdp")),
        partial(loads_and_resumes, first, second, tmp_path),
        partial(transforms_and_fresh_layers, first, tmp_path),
    )


def initializes_and_steps(model_type):
    reference, _, batch = small_call(model_type, padded=True)
    model = on_meta(lambda: type(reference)(reference.config))
    plan = explorer.solve(explorer.capture(model, (), batch), h100s(2), recipe="fsdp")
    model = explorer.parallelize(model, plan)
    with torch.no_grad():
        for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            ours, spread = ours.full_tensor(), theirs.std(correction=0)
            if spread == 0 or theirs.numel() > 200:
                assert ours.std(correction=0).item() == pytest.approx(spread.item(), rel=0.3), (model_type, name)
                assert (ours.mean() - theirs.mean()).abs() <= 0.5 * spread + 1e-6, (model_type, name)
            theirs.copy_(ours)
    assert_same_state(model, reference)
    short = {
        name: x[:5, :9].clone() if x.ndim == 2 else x[:5] for name, x in batch.items() if isinstance(x, torch.Tensor)
    }
    for each in (batch, short):
        assert_same_step(model, reference, lambda m: call(m, **each).loss, 2e-3)  # noqa: B023


@pytest.mark.sweep
def test_architectures_get_their_usual_initialization():
    check_on(2, *(partial(initializes_and_steps, model_type) for model_type in [*CORE, "mamba", "swin", "mixtral"]))


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = [
    "The harbour was empty when the ferry came in, and the gulls had gone to sleep on the roof of the fish market.",
    "To sort a list, split it in two, sort each half, and merge the halves.",
]


def loss_from_the_hub(plan, config, batch):
    model = on_meta(lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    model = explorer.parallelize(model, plan, checkpoint=SMOL)
    with torch.no_grad():
        return call(model.eval(), **batch).loss.item()


@pytest.mark.sweep
def test_smollm2_has_the_loss_that_transformers_gives():
    try:
        reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        batch = dict(transformers.AutoTokenizer.from_pretrained(SMOL)(TEXT, padding=True, return_tensors="pt"))
    except OSError:
        needs(False, "the Hugging Face Hub")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with torch.no_grad():
        expected = reference(**batch).loss.item()
    assert expected < 5  # an untrained model would have 10.8
    graph = explorer.capture_hf(SMOL, batch_size=2, seq_len=32, padded=True)
    plan = explorer.solve(graph, h100s(2), recipe="fsdp")
    (loss,) = check_on(2, partial(loss_from_the_hub, plan, reference.config, batch))
    assert loss == pytest.approx(expected, rel=1e-4)
