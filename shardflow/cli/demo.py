"""`shardflow demo`: the whole job in small, from writing shards to reduced statistics."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Annotated, Any

import torch
import typer
from torch.nn.parallel import DistributedDataParallel

import shardflow as sf
from shardflow.cli.terminal import AsJson, counted, print_json, say
from shardflow.demo.corpus import tokenize, write_corpus
from shardflow.demo.model import ByteModel, train_step
from shardflow.distributed.group import membership
from shardflow.distributed.launch import on_ranks, under_torchrun

_MODULES = 30
_BATCH_TOKENS = 4096


def demo(
    ranks: Annotated[int, typer.Option(min=1, max=16, help="Processes that train together.")] = 2,
    workers: Annotated[int, typer.Option(min=0, max=16, help="Worker processes for each rank.")] = 2,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the text.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Train a tiny language model on length-sorted Parquet shards.

    The text is the source of Python's standard library. Nothing is downloaded, and nothing is left behind.
    """
    if under_torchrun():
        raise ValueError("the demo starts its own ranks: run it without torchrun")
    started = perf_counter()
    with tempfile.TemporaryDirectory(prefix="shardflow-demo-") as folder:
        result = on_ranks(partial(_run, folder, workers, epochs, quiet=as_json), ranks)
    assert result
    if as_json:
        print_json(result)
        return
    padding, unsorted = result["epochs"][-1]["padding"], result["unsorted_padding"]
    say()
    say(f"Padding: {padding:.1%} of each batch, against {unsorted:.1%} with no sort.", "bold")
    saved, seconds = 1 - (1 - unsorted) / (1 - padding), perf_counter() - started
    say(f"The sort saved {saved:.0%} of the model's work. Done in {seconds:.1f} s.")


def _run(folder: str, workers: int, epochs: int, *, quiet: bool) -> dict[str, Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder  # or torch's optimisers leave an empty folder behind
    rank, ranks = membership()
    tell: Callable[..., None] = say if rank == 0 and not quiet else lambda *_: None
    shards = sf.all_reduce(len(write_corpus(folder, _MODULES)), "sum")
    texts = sf.read_parquet(folder)
    tell(f"Wrote {len(texts):,} paragraphs of Python's standard library to {shards} Parquet shards.")
    tell(f"Sorting them by length and training on {counted(ranks, 'rank')} with {counted(workers, 'worker')} each.")
    tell()
    tell("epoch  records  steps   loss  accuracy  padding", "bold")

    records = texts.sharding_filter().flatmap(tokenize, "text")
    by_length = records.global_sort("length", layout="interleaved", cache=True)
    batches = by_length.batch_by_tokens(_BATCH_TOKENS, "length").shuffle().collate(pad=0)

    torch.manual_seed(0)
    model = DistributedDataParallel(ByteModel()) if ranks > 1 else ByteModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    rows: list[dict[str, Any]] = []
    with sf.DataLoader2(batches, num_workers=workers) as loader:
        for epoch in range(1, epochs + 1):
            stats = sf.EpochStats()
            for batch in loader:
                train_step(model, optimizer, batch, stats)
            row = {"epoch": epoch, "records": sf.all_reduce(loader.stats().delivered, "sum")}
            row |= {"steps": loader.stats().steps} | {name: each.mean for name, each in stats.reduce().items()}
            tell("{epoch:5}  {records:7,}  {steps:5}  {loss:5.3f}  {accuracy:8.1%}  {padding:7.1%}".format(**row))
            rows.append(row)
    batch_size = round(row["records"] / row["steps"] / ranks)
    return {"ranks": ranks, "workers": workers, "epochs": rows, "unsorted_padding": _padding(records, batch_size)}


def _padding(records: sf.Pipe, batch_size: int) -> float:
    """The share of padding in shuffled batches."""
    stats = sf.EpochStats()
    with sf.DataLoader2(records.shuffle().batch(batch_size).collate(pad=0)) as loader:
        for batch in loader:
            stats.update({"padding": ~batch["input_ids_mask"].flatten()})
    return stats.reduce()["padding"].mean
