"""Context parallelism and packed documents: their kernels on every rank, their prices, and whole steps."""

import copy
import itertools
import queue
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
import transformers

import explorer
from explorer import Recipe
from explorer.graph import ops
from explorer.graph.tiles import even_ends, packed_tiles, pairs_in, tiles_of
from explorer.plan.summary.context import contexts
from explorer.plan.summary.headline import headline_text
from explorer.program.instructions import Compute
from explorer.runtime.kernels import context as context_kernels
from explorer.runtime.kernels import documents as packed_kernels
from explorer.runtime.kernels.context import ContextRank
from explorer.runtime.kernels.dispatch import Local, kernel_for
from explorer.runtime.replay.values import whole_value
from explorer.sharding.context import Context, with_gathered_keys
from explorer.sharding.signature import signature_of
from explorer.sharding.strategy import Split, strategy_for
from explorer.views.lanes import lanes_of
from tests.architectures import small_call
from tests.helpers import Step, assert_matches, h100s, one_device, random_plan, replay_all
from tests.training import assert_same_step, call, check_on, from_file, programs_of

CPU = torch.device("cpu")
KINDS = ["all_gather", "ring", "all_to_all"]


def positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def distance(length):
    return torch.arange(length)[None] - torch.arange(length)[:, None]


def same_document(position_ids):
    documents = (position_ids == 0).cumsum(1)
    return (documents[:, :, None] == documents[:, None, :]).unsqueeze(1)


def seen(length):
    return (torch.arange(length) >= torch.tensor([[length // 2], [0]])).view(2, 1, 1, length)


# From a length and two rows' positions, the arguments of scaled_dot_product_attention.
MASKS = {
    "full": lambda n, p: {},
    "causal": lambda n, p: {"is_causal": True},
    "window": lambda n, p: {"attn_mask": (distance(n) <= 0) & (distance(n) > -n // 4)},
    "two-sided window": lambda n, p: {"attn_mask": distance(n).abs() < n // 5 + 1},
    "left padding": lambda n, p: {"attn_mask": (distance(n) <= 0) & seen(n)},
    "padding alone": lambda n, p: {"attn_mask": seen(n)},
    "bias": lambda n, p: {"attn_mask": (distance(n).double() / n).masked_fill(distance(n) > 0, -torch.inf)},
    "packed": lambda n, p: {"attn_mask": same_document(p) & (distance(n) <= 0)},
    "packed window": lambda n, p: {"attn_mask": same_document(p) & (distance(n) <= 0) & (distance(n) > -3)},
    "packed both ways": lambda n, p: {"attn_mask": same_document(p)},
}


def attention_case(mask, length, key_heads=2, value_width=4):
    """The graph's two attention nodes, all tensors that they read, and torch's own results."""
    torch.manual_seed(0)
    shapes = (2, 4, length, 4), (2, key_heads, length, 4), (2, key_heads, length, value_width)
    qkv = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    position_ids = positions([1, length - 1], [length // 3 + 1, length - length // 3 - 1])

    def forward(module, q, k, v, p):
        return F.scaled_dot_product_attention(q, k, v, **MASKS[mask](length, p), enable_gqa=True)

    graph, values = explorer.capture(Step(forward), (*qkv, position_ids)), {}
    for node in graph.nodes:
        if node.op in ops.SOURCES:
            values[node.outputs[0].id] = whole_value(graph, node, CPU)
        elif node.is_op:
            results = kernel_for(node, Local.whole(node), CPU)([values[value.id] for value in node.inputs])
            values.update(zip((value.id for value in node.outputs), results, strict=True))
    nodes, out = [node for node in graph.nodes if node.op in ops.ATTENTIONS], forward(None, *qkv, position_ids)
    return nodes, values, [out, *torch.autograd.grad(out, qkv, values[nodes[1].inputs[0].id])]


def on_threads(nodes, values, mesh, gathers, first_axis=0):
    """The whole output and gradients, with a thread for each rank."""
    mail, ranks = defaultdict(queue.Queue), list(itertools.product(*map(range, mesh)))
    for pair in itertools.product(range(len(ranks)), repeat=2):
        mail[pair]
    order = [*range(first_axis, len(mesh)), *range(first_axis)]

    def rank(number):
        def send_receive(sent, to, received, source):
            mail[number, to].put(sent.clone())
            post = mail[source, number]
            ticket = tickets[source] = tickets[source] + 1

            def wait():
                while len(letters[source]) < ticket:
                    letters[source].append(post.get(timeout=20))
                assert letters[source][ticket - 1].shape == received.shape
                received.copy_(letters[source][ticket - 1])

            return wait

        tickets, letters, own, parts = defaultdict(int), defaultdict(list), {}, []
        at = sorted(ranks, key=lambda rank: [rank[axis] for axis in order]).index(ranks[number])
        for node in nodes:
            strategy = strategy_for(
                node, signature_of(node), [Split("sequence", node.shape[2])] * len(mesh), mesh, first_axis
            )
            strategy = with_gathered_keys(node, strategy) if gathers else strategy
            inputs, outputs = (
                [layout.box(value.shape, mesh, ranks[number]) for layout, value in zip(*side, strict=True)]
                for side in ((strategy.inputs, node.inputs), (strategy.outputs, node.outputs))
            )
            local = Local(inputs, outputs, place=ContextRank(Context.of(node, strategy.inputs, mesh), at, send_receive))
            given = [own.get(value.id, values[value.id][box]) for value, box in zip(node.inputs, inputs, strict=True)]
            own |= dict(zip((value.id for value in node.outputs), kernel_for(node, local, CPU)(given), strict=True))
            parts += [(value, box, own[value.id]) for value, box in zip(node.outputs, outputs, strict=True)]
        return [parts[0], *parts[2:]]

    with ThreadPoolExecutor(len(ranks)) as pool:
        everyones = list(pool.map(rank, range(len(ranks))))
    wholes = [torch.zeros(value.shape, dtype=torch.float64) for value, _, _ in everyones[0]]
    for parts in everyones:
        for whole, (_, box, part) in zip(wholes, parts, strict=True):
            whole[box] += part
    return wholes


@pytest.mark.parametrize("mask", MASKS)
def test_the_ranks_together_give_torchs_attention(mask):
    for length, key_heads, value_width in ((24, 2, 4), (5, 1, 4), (13, 4, 6), (701, 1, 4)):
        nodes, values, expected = attention_case(mask, length, key_heads, value_width)
        assert ("documents" in nodes[0].args) == ("packed" in mask)
        torch.testing.assert_close([values[value.id] for value in (nodes[0].outputs[0], *nodes[1].outputs)], expected)
        for mesh, first_axis in (((3,), 0), ((2, 2), 1)) + (((8,), 0),) * (length < 99):
            for gathers in (False, True):
                torch.testing.assert_close(on_threads(nodes, values, mesh, gathers, first_axis), expected)


@pytest.mark.parametrize("value_width", [4, 6])
def test_a_mask_of_the_least_float_changes_only_the_queries_that_see_nothing(value_width, monkeypatch):
    visible = (distance(24) <= 0) & seen(24)
    mask = torch.zeros(visible.shape, dtype=torch.float64).masked_fill(~visible, torch.finfo(torch.float64).min)
    monkeypatch.setitem(MASKS, "least", lambda n, p: {"attn_mask": mask})
    nodes, values, _ = attention_case("least", 24, value_width=value_width)
    counted, (grad, *qkv) = visible.any(-1, keepdim=True), (values[value.id] for value in nodes[1].inputs[:4])
    values[nodes[1].inputs[0].id], qkv = grad * counted, [x.detach().requires_grad_() for x in qkv]
    expected = F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True) * counted
    out, *gradients = on_threads(nodes, values, (3,), gathers=False)
    torch.testing.assert_close([out * counted, *gradients], [expected, *torch.autograd.grad(expected, qkv, grad)])


def test_tiles_cover_each_visible_pair_once():
    draw = random.Random(0)
    for _ in range(300):
        queries, keys = (range(*sorted(draw.sample(range(400), 2))) for _ in range(2))
        band, length = (-draw.randrange(400), draw.choice([0, 0, draw.randrange(99)])), draw.choice([400, 37, 150])
        documents = torch.arange(400) // length
        visible = (distance(400) >= band[0]) & (distance(400) <= band[1])
        covered = torch.zeros(400, 400, dtype=torch.int64)
        for tile in packed_tiles(queries, keys, band, even_ends(400, length)):
            box = slice(tile.queries.start, tile.queries.stop), slice(tile.keys.start, tile.keys.stop)
            ones = torch.ones_like(visible[box])
            covered[box] += {"full": ones, "causal": ones.tril(), "masked": visible[box]}[tile.kind]
        wanted = torch.zeros_like(covered)
        box = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
        wanted[box] = (visible & (documents[:, None] == documents))[box]
        assert torch.equal(covered, wanted)


@pytest.mark.parametrize("gathers", [False, True])
def test_causal_work_is_even_on_every_rank_in_every_step(gathers):
    (node, _), *_ = attention_case("causal", 64)
    strategy = strategy_for(node, signature_of(node), [Split("sequence", 64)], (4,))
    context = Context.of(node, (with_gathered_keys(node, strategy) if gathers else strategy).inputs, (4,))

    def pairs(at, step):
        sides = itertools.product(context.queries(at), context.keys(at, step))
        return sum(pairs_in(tile) for queries, keys in sides for tile in tiles_of(queries, keys, (-63, 0), False))

    work = [[pairs(at, step) for at in range(4)] for step in range(context.steps)]
    assert all(len(set(step)) == 1 for step in work) and sum(map(sum, work)) == 64 * 65 // 2


@pytest.mark.parametrize("mask", ["packed", "packed window", "packed both ways"])
def test_flash_attention_is_given_each_documents_edges(mask, monkeypatch):
    """A stand-in for the CUDA kernel, which follows its documentation."""

    class Flash:
        @staticmethod
        def attend(q, k, v, edges, is_causal, scale, window_size_left, window_size_right):
            documents, apart = torch.bucketize(torch.arange(len(q)), edges, right=True), distance(len(q))
            visible = (documents[:, None] == documents) & ((apart <= 0) | (not is_causal))
            visible &= (apart >= -window_size_left) | (window_size_left < 0)
            visible &= (apart <= window_size_right) | (window_size_right < 0)
            heads = (x.transpose(0, 1) for x in (q, k, v))
            return F.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True).transpose(0, 1)

        def _flash_attention_forward(self, q, k, v, edges, _, longest, __, dropout, is_causal, debug, **options):
            assert edges.dtype == torch.int32 and longest == edges.diff().max()
            return self.attend(q, k, v, edges, is_causal, **options), torch.arange(q.numel() // 4.0).view(4, -1)

        def _flash_attention_backward(self, grad, q, k, v, out, lse, edges, *rest, **options):
            assert torch.equal(lse, torch.arange(q.numel() // 4.0).view(4, -1).to(lse))
            with torch.enable_grad():
                qkv = [x.detach().requires_grad_() for x in (q, k, v)]
                return torch.autograd.grad(self.attend(*qkv, edges, rest[4], **options), qkv, grad)

    monkeypatch.setattr(context_kernels, "has_packed_kernel", lambda *_: True)
    monkeypatch.setattr(packed_kernels, "aten", Flash())
    nodes, values, expected = attention_case(mask, 24)
    torch.testing.assert_close([values[value.id] for value in (nodes[0].outputs[0], *nodes[1].outputs)], expected)
    monkeypatch.undo()
    q, k, v, documents = (values[value.id] for value in nodes[0].inputs)
    qkv = [x.to("meta", torch.bfloat16) for x in (q, k, v)]  # torch's own schemas take the arguments too
    out, lse = packed_kernels.forward(*qkv, documents, nodes[0].args["band"], None)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    gradients = packed_kernels.backward((out, *qkv, out), lse, documents, nodes[0].args["band"], None)
    assert [x.shape for x in gradients] == [x.shape for x in qkv]


NOT_PACKED = {
    "any ids": lambda p: (p[:, :, None] == p[:, None, :]).unsqueeze(1),
    "or": lambda p: same_document(p) | (distance(8) == -1),
    "padded too": lambda p: same_document(p) & seen(8),
    "every second": lambda p: same_document(p) & (distance(8) % 2 == 0),
    "positions that may not count up": lambda p: same_document(p) & (p[:, None, None, :] <= p[:, None, :, None]),
}


@pytest.mark.parametrize("name", NOT_PACKED)
def test_any_other_mask_stays_a_mask(name):
    model = Step(lambda m, q, p: F.scaled_dot_product_attention(q, q, q, NOT_PACKED[name](p)))
    graph = explorer.capture(model, (torch.ones(2, 2, 8, 4), positions([8], [3, 5])), training=False)
    (node,) = (node for node in graph.nodes if node.op == ops.ATTENTION)
    assert "documents" not in node.args and node.args["mask"] is not None


def decoder(name="llama", batch=2, length=13, padded=False, packed=None, **changes):
    model, _, inputs = small_call(name, batch, **changes)
    ids = torch.randint(2, 101, (batch, length))
    inputs |= {"input_ids": ids, "labels": ids}
    if padded:
        inputs["attention_mask"] = mask = (torch.arange(length) >= torch.arange(batch)[:, None] * 5).long()
        inputs["labels"] = ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    return model, (), inputs | ({"position_ids": positions(*packed)} if packed else {})


def under(example, recipe, mesh=(4,), **options):
    return example, explorer.solve(explorer.capture(*example), h100s(*mesh), recipe=recipe, **options)


def split(kind, axis="dp", **fields):
    return Recipe(context_axis=axis, context=kind, **fields)


PACKED = [[4, 9], [1, 7, 5]]
EXAMPLES = {
    "one key head": lambda: decoder(batch=1, num_key_value_heads=1),
    "window": lambda: decoder("mistral", length=30),
    "padded": lambda: decoder(padded=True),
    "packed window": lambda: decoder("mistral", packed=PACKED),
    "encoder": lambda: decoder("bert", padded=True),
    "written out": lambda: decoder(attn_implementation="eager"),
    "mixture": lambda: decoder("mixtral"),
}


def assert_all_match(cases):
    for (example, _), run in zip(cases, replay_all([plan for _, plan in cases]), strict=True):
        assert_matches(one_device(*example), run)


@pytest.mark.slow
def test_a_replay_matches_one_device():
    cases = [
        under(example(), split(kind), recompute="full")
        for example, kind in zip(EXAMPLES.values(), KINDS[1::-1] * 2, strict=False)
    ]
    cases += [under(decoder(), split(kind, tensor_axis="tp"), (2, 2)) for kind in KINDS]
    assert [list(contexts(plan)) for _, plan in cases[-3:]] == [[kind] for kind in KINDS]
    assert_all_match(cases)


@pytest.mark.slow
def test_a_split_backward_follows_a_whole_forward_whose_kernel_keeps_no_log_sum_exp():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = torch.nn.Linear(8, 32)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(2, (2, 16)).transpose(1, 2).split([6, 6, 4], 3)  # narrow values
            return F.scaled_dot_product_attention(q, k, v, is_causal=True).square().mean()

    def splits(plan):
        program, nodes = plan.program, plan.graph.nodes
        runs = (i for i in program.forward + program.backward if isinstance(i, Compute) and not i.recomputed)
        return [bool(program.buffers[i.inputs[0]].layout.dims[2]) for i in runs if nodes[i.node].op in ops.ATTENTIONS]

    graph = explorer.capture(*(example := (Attention(), (torch.randn(2, 12, 8),), {})))
    plans = (random_plan(graph, h100s(2), random.Random(seed)) for seed in range(200))
    mixed = [plan for plan in plans if len(set(splits(plan))) == 2][:8]
    assert {tuple(splits(plan)) for plan in mixed} == {(False, True), (True, False)}
    assert_all_match([(example, plan) for plan in mixed])


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_kind_matches_one_device_on_each_example(name):
    example = EXAMPLES[name]()
    cases = [under(example, split(kind), recompute="full") for kind in KINDS]
    cases += [under(example, split(kind, "tp", tensor_axis="dp"), (2, 2)) for kind in KINDS]
    cases += [under(example, split("ring", "tp", replicate="tp"), (2, 2))]
    cases += [(example, random_plan(cases[0][1].graph, h100s(2, 2), random.Random(seed))) for seed in range(2)]
    assert_all_match(cases)


def trains_on_other_documents(plan):
    reference, _, inputs = decoder(packed=PACKED)
    model = explorer.parallelize(copy.deepcopy(reference), plan)
    for rows in (PACKED, [[13], [1] * 13], [[6, 7], [12, 1]]):
        batch = inputs | {"position_ids": positions(*rows)}
        assert_same_step(model, reference, lambda each, batch=batch: call(each, **batch).loss)
    assert [step.plan.program for step in programs_of(model)] == [plan.program]
    batch = decoder(length=10, packed=[[10], [3, 7]])[2]  # another length takes a trace, and keeps the plan's kind
    assert_same_step(model, reference, lambda each: call(each, **batch).loss)
    assert contexts(programs_of(model)[-1].plan) == contexts(plan)


@pytest.mark.sweep
def test_documents_may_change_in_training_with_no_new_trace(tmp_path):
    plans = (from_file(under(decoder(packed=PACKED), r, (2,))[1], tmp_path) for r in ("fsdp", *map(split, KINDS[:2])))
    check_on(2, *(partial(trains_on_other_documents, plan) for plan in plans))


@cache
def llama(batch, length, layers=2, **options):
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8, vocab_size=1024)
    return explorer.capture_hf(config, batch_size=batch, seq_len=length, compute_dtype="bf16", **options)


def attention_time(plan):
    return plan.nodes().query(f"op in {list(ops.ATTENTIONS)}").time.sum()


def test_packed_attention_costs_only_its_documents(tmp_path):
    whole, packed = (explorer.solve(llama(1, 16384, packed=n), h100s(1), recipe="ddp") for n in (None, 1024))
    assert 1 / 16 < attention_time(packed) / attention_time(whole) < 1 / 5
    assert max(value.numel for node in packed.graph.nodes for value in node.outputs) < 16384**2
    assert "documents of 1,024 tokens" in headline_text(packed, ())
    graph = from_file(packed, tmp_path).graph
    replayed = whole_value(graph, graph.nodes[graph.inputs["position_ids"].node], CPU)
    assert torch.equal(replayed, positions([1024] * 16))


def test_a_users_own_positions_are_priced_by_their_pairs():
    graph = explorer.capture(*decoder(length=16, packed=[[16], [4] * 4]))
    assert {node.args["document_length"] for node in graph.nodes if node.op in ops.ATTENTIONS} == {(256 + 64) // 32}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: llama(1, 64, packed=0), "packed"),
        (lambda: llama(1, 64, packed=8, padded=True), "Drop padded or packed"),
        (lambda: explorer.capture_hf(transformers.T5Config(), batch_size=1, seq_len=8, packed=4), "no position_ids"),
        (lambda: Recipe(context="ring"), "no axis for it"),
        (lambda: Recipe(context_axis="cp", context="zigzag"), "ring"),
        (lambda: Recipe(context_axis="tp", tensor_axis="tp"), "other than tensor_axis"),
        (lambda: explorer.solve(llama(1, 64), h100s(2), recipe=split("ring", "cp")), "no axis 'cp'"),
        (lambda: explorer.solve(llama(1, 64), h100s(2), recipe=split("ring")).to_torch(), "context parallelism"),
    ],
)
def test_bad_input_says_what_to_do(make, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        make()


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_context_shares_out_attention_and_memory(kind):
    one, split_up = (explorer.solve(llama(1, 65536), h100s(n), recipe=split(kind)) for n in (1, 8))
    assert 1 / 8 < attention_time(split_up) / attention_time(one) < 1.5 / 8  # a short tile runs further from the peak
    assert split_up.peak_memory < (1.7 if kind == "all_gather" else 1.3) / 8 * one.peak_memory
    assert split_up.input_placements["input_ids"] == {"dp": "R"}
    assert "8-way context parallelism over dp" in (headline := headline_text(split_up, ()))
    assert ("context" in split_up.traits) == (kind != "all_to_all") and "published runs like it" in headline
    assert one.typical_error < 0.1


def test_a_ring_hides_its_transfers_as_far_as_its_tiles_last():
    def transfers(length, network):
        plan = explorer.solve(llama(1, length), h100s(16, network=network), recipe=split("ring"))
        rows = plan.collectives().query("kind == 'send_recv'")
        return plan, rows.exposed.sum() / rows.time.sum()

    (plan, fast), (_, slow) = transfers(2**19, "3200Gb/s"), transfers(2**16, "100Gb/s")
    assert fast < 0.6 and slow > 0.9
    lanes = lanes_of(plan, plan.simulation)
    sent = [span for span in lanes["over dp"] + lanes.get("over dp, lane 2", []) if "send_recv" in span.what]
    computing = [span for span in lanes["compute"] if span.kind == "forward"]
    assert any(work.start < span.start < work.end for span in sent for work in computing)


@pytest.mark.slow
def test_the_search_splits_the_context_where_heads_run_out():
    plan = explorer.solve(llama(1, 2**18), h100s(4, 8))
    assert contexts(plan).keys() & {"ring", "all_gather"}
    recipes = [split(kind, tensor_axis="tp") for kind in KINDS]
    assert plan.step_time <= 1.01 * min(explorer.solve(plan.graph, plan.cluster, recipe=r).step_time for r in recipes)
    assert not contexts(explorer.solve(llama(32, 4096), h100s(4, 8)))


@pytest.mark.sweep
def test_a_replays_peak_is_the_plans():
    cpu = h100s(2)
    example = decoder(batch=1, length=2048, hidden_size=128, intermediate_size=384, head_dim=32)
    packed = example[0], (), example[2] | {"position_ids": positions([256] * 8)}
    cases = [*((example, split(kind)) for kind in KINDS), (packed, split("ring")), (packed, "ddp")]
    plans = [explorer.solve(explorer.capture(*each), cpu, recipe=recipe) for each, recipe in cases]
    ratios = [run.peak_memory / plan.peak_memory for plan, run in zip(plans, replay_all(plans), strict=True)]
    assert ratios == pytest.approx([1] * len(plans), abs=0.05)
