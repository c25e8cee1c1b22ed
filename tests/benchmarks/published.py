"""The published measurements in tests/data/measurements, and each row's prediction through the public interface."""

import re
from pathlib import Path

import pandas as pd
import transformers

import explorer
from explorer.hardware.catalogue import CATALOGUE, find_gpu

FOLDER = Path(__file__).parent.parent / "data" / "measurements"
_CUDNN_FROM = "2025-10"  # torch 2.9, which prefers it on Hopper
_RECOMPUTE = {"none": "none", "selective_op": "selective", "full": "full", "every_2nd_layer": "none"}


def table(name):
    return pd.read_csv(FOLDER / f"{name}.csv")


def _gpu(row, catalogue):
    return catalogue[find_gpu(row.gpu).name]


def matmul_times(rows, catalogue=CATALOGUE):
    """In microseconds, as are the measurements."""
    clusters = {name: explorer.Cluster(gpu, {"x": 1}) for name, gpu in catalogue.items()}
    return [clusters[row.gpu].matmul_time(row.m, row.n, row.k, "bfloat16") * 1e6 for row in rows.itertuples()]


def collective_times(rows, catalogue=CATALOGUE):
    """Where a source does not state its network's rate, it is the GPU's usual one."""
    times = []
    for row in rows.itertuples():
        nics = re.search(r"(\d+)x(\d+)Gb/s", row.network)
        network = nics and int(nics[1]) * int(nics[2]) * 1e9 / 8
        cluster = explorer.Cluster(catalogue[row.gpu], {"x": row.ranks}, network=network)
        times.append(cluster.collective_time(row.collective.replace("alltoall", "all_to_all"), row.bytes, "x") * 1e6)
    return times


def config_of(row):
    if row.arch == "llama":
        return transformers.LlamaConfig(
            num_hidden_layers=row.n_layers,
            hidden_size=row.d_model,
            intermediate_size=row.d_ffn,
            num_attention_heads=row.n_heads,
            num_key_value_heads=row.n_kv_heads,
            vocab_size=row.vocab,
            max_position_embeddings=row.seq_len,
            tie_word_embeddings=bool(row.tied_embeddings),
        )
    return transformers.GPT2Config(
        n_layer=row.n_layers,
        n_embd=row.d_model,
        n_inner=row.d_ffn,
        n_head=row.n_heads,
        vocab_size=row.vocab,
        n_positions=row.seq_len,
        tie_word_embeddings=bool(row.tied_embeddings),
        activation_function="gelu",  # MPT's is one kernel, where GPT-2's is eight
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
    )


def memory_runs():
    """The runs that publish the allocator's peak."""
    return pd.concat([table("training_runs"), table("memory_runs")], ignore_index=True).dropna(
        subset="peak_reserved_gib"
    )


def rebuild(row, catalogue=CATALOGUE, graph=None):
    """The plan for a published run's own recipe."""
    batch = row.global_batch // row.grad_accum
    graph = graph or explorer.capture_hf(config_of(row), batch_size=batch, seq_len=row.seq_len, compute_dtype="bf16")
    sizes = {"replicate": row.dp_replicate, "shard": row.dp_shard, "tp": row.tp}
    network = None if pd.isna(row.internode_gbit_per_node) else f"{row.internode_gbit_per_node}Gb/s"
    odd = [f"model.layers.{i}" for i in range(1, row.n_layers, 2)]
    mesh, gpu = {name: size for name, size in sizes.items() if size > 1}, _gpu(row, catalogue)
    has_cudnn = gpu.name == "B200" or (pd.notna(row.date) and row.date >= _CUDNN_FROM)
    older = "flash1" if row.framework == "llm-foundry" else "flash2"  # MPT's default is its own Triton kernel
    return explorer.solve(
        graph,
        explorer.Cluster(gpu, mesh, gpus_per_node=row.gpus_per_node, network=network),
        recipe=explorer.Recipe(
            reshard_after_forward=bool(row.reshard_after_forward),
            replicate=("replicate",) if row.dp_replicate > 1 else (),
            tensor_axis="tp" if row.tp > 1 else None,
            chunked_loss="loss in" in row.notes and "chunks" in row.notes,
            checkpoint=odd if row.activation_checkpointing == "every_2nd_layer" else (),
        ),
        recompute=_RECOMPUTE[row.activation_checkpointing],
        compile=bool(row.compile),
        reduce_dtype=None if pd.isna(row.grad_reduce_dtype) else row.grad_reduce_dtype,
        grad_accum=row.grad_accum,
        software=explorer.Software(attention="auto" if has_cudnn else older),
        memory_budget="1TiB",  # the run did fit, so no budget may refuse it
    )
