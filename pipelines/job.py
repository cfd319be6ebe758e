"""What the three jobs share: their options, the process group, and an epoch loop that survives restarts."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardflow as sf
from shardflow.distributed.launch import join_torchrun

Step = Callable[[nn.Module, torch.optim.Optimizer, Any, sf.EpochStats], None]


def options(name: str, description: str | None, *, epochs: int, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="URL", help="shards to train on; by default they are made in the folder")
    parser.add_argument("--folder", type=Path, default=Path("runs", name), help="for the checkpoint (%(default)s)")
    parser.add_argument("--epochs", type=int, default=epochs, help="passes over the data in all (%(default)s)")
    parser.add_argument("--learning-rate", type=float, default=learning_rate, help="Adam's (%(default)s)")
    parser.add_argument("--workers", type=int, default=2, help="worker processes for each rank (%(default)s)")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the shuffle (%(default)s)")
    return parser


@contextmanager
def join_ranks() -> Iterator[torch.device]:
    """Joins torchrun's ranks, if there are any, and gives this rank's device: a GPU if there is one for each."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    join_torchrun("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def report(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


def default_data(args: argparse.Namespace, write: Callable[[Path], object]) -> Path:
    """The folder that `write` fills. A resumed job keeps the files that its checkpoint belongs to."""
    folder: Path = args.folder / "data"
    if not _checkpoint(args).exists():
        write(folder)
    return folder


def train(model: nn.Module, batches: sf.Pipe, step: Step, args: argparse.Namespace) -> None:
    """Call `step` on every batch of every epoch, going on from the checkpoint if there is one.

    The figures that it prints for a resumed epoch cover the batches since the restart.
    """
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    device = next(model.parameters()).device
    with sf.DataLoader2(batches, num_workers=args.workers, seed=args.seed, device=device) as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        first_epoch, steps = _restore(_checkpoint(args), parts)
        replica = DistributedDataParallel(model) if dist.is_initialized() else model
        for epoch in range(first_epoch, args.epochs):
            stats = sf.EpochStats()
            for batch in loader:
                step(replica, optimizer, batch, stats)
                if (steps := steps + 1) % args.save_every == 0:
                    _save(_checkpoint(args), parts, epoch, steps)
            _save(_checkpoint(args), parts, epoch + 1, steps)
            figures = (f"{name} {each.mean:.4f}" for name, each in stats.reduce().items())
            report(", ".join([f"epoch {epoch + 1}", f"step {steps}", *figures]))


def _checkpoint(args: argparse.Namespace) -> Path:
    return Path(args.folder, "checkpoint.pt")


def _save(path: Path, parts: dict[str, Any], epoch: int, steps: int) -> None:
    if is_first_rank():  # the loader's state, like the model's, is the same on every rank
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"version": 1, "epoch": epoch, "steps": steps, **state}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)  # so that a kill never leaves half a checkpoint


def _restore(path: Path, parts: dict[str, Any]) -> tuple[int, int]:
    if not path.exists():
        return 0, 0
    state = torch.load(path, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    report(f"resumed from {path} after step {state['steps']}")
    return state["epoch"], state["steps"]
