"""Train through random kills, store faults and resizes, and verify that no record is lost or repeated.

    python scripts/soak.py [--kills 200] [--seed 0]

Several jobs read Parquet and tar shards from a real S3 server on loopback, behind a proxy that spoils requests. Each
life of a job has 1 to 4 ranks with 0 to 2 workers, starts from the job's checkpoint, and ends when a rank or a worker
gets SIGKILL. In place of weights, a checkpoint holds the ids that were trained on. It needs `scripts/get-s3-server`.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import shardflow as sf
from shardflow import cli
from shardflow.storage import StorageError

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support import s3
from tests.support.proxy import Proxy

RECORDS = 1500
PATIENCE_SECONDS = 120
PARQUET, TARS, TAR_INDEX = "s3://soak/parquet", "s3://soak/tars", "s3://soak/tars.index"
FORK = multiprocessing.get_context("fork")


def tokens_of(number: int) -> list[int]:
    return [number] * (1 + number * 7919 % 60)


def is_kept(record: dict[str, Any]) -> bool:
    """It empties some shards and thins the others, so that ranks run short."""
    return bool(record["id"] % 3) and not 300 <= record["id"] < 700


def jittered(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"noise": random.random()}


def parquet() -> sf.Pipe:
    return sf.read_parquet(PARQUET).sharding_filter()


def tars(*, indexed: bool, shuffled: bool) -> sf.Pipe:
    samples = sf.read_webdataset(TARS, index=TAR_INDEX if indexed else None).sharding_filter()
    return (samples.shuffle(buffer_size=200) if shuffled else samples).decode().map(lambda sample: sample["json"])


def token_batches(records: sf.Pipe) -> sf.Pipe:
    return records.global_sort("length", layout="interleaved").batch_by_tokens(600, "length").shuffle()


JOBS: dict[str, Callable[[], sf.Pipe]] = {
    "parquet shuffle map": lambda: parquet().shuffle().map(jittered).batch(16),
    "parquet shuffle filter": lambda: parquet().shuffle().filter(is_kept).batch(16),
    "parquet filter sort": lambda: parquet().filter(is_kept).global_sort("length").batch(16),
    "parquet sort tokens": lambda: token_batches(parquet().map(jittered)),
    "tar shuffle": lambda: tars(indexed=False, shuffled=True).batch(16),
    "tar filter tokens": lambda: tars(indexed=False, shuffled=False).filter(is_kept).batch_by_tokens(600, "length"),
    "indexed tar shuffle filter": lambda: tars(indexed=True, shuffled=True).filter(is_kept).batch(16),
    "indexed tar sort tokens": lambda: token_batches(tars(indexed=True, shuffled=False)),
}


def write_data() -> None:
    records = [{"id": n, "length": len(tokens_of(n)), "tokens": tokens_of(n)} for n in range(RECORDS)]
    sf.IterableWrapper(records).write_parquet(PARQUET, max_file_bytes=100_000)
    samples = [{"__key__": f"{record['id']:05}", "json": record} for record in records]
    sf.IterableWrapper(samples).write_webdataset(TARS, max_file_bytes=250_000)
    if cli.main(["index", TARS, "--output", TAR_INDEX]):
        raise RuntimeError("the tars could not be indexed")


@dataclass(frozen=True)
class Life:
    """One run of a job, from its checkpoint until it is killed or has finished `last_epoch`."""

    job: str
    folder: Path
    ranks: int
    workers: int
    save_every: int
    last_epoch: int | None = None

    def checkpoint(self) -> dict[str, Any]:
        path = self.folder / f"{self.job}.json"
        return json.loads(path.read_text()) if path.exists() else {"epochs": [[]], "loader": None}

    def train(self, rank: int, store: str, steps: Any) -> None:
        os.environ["LOCAL_WORLD_SIZE"] = str(self.ranks)
        dist.init_process_group("gloo", store=dist.FileStore(store, self.ranks), rank=rank, world_size=self.ranks)
        saved = self.checkpoint()
        dist.barrier()
        if rank == 0:
            steps.value = 0
        # These are how a rank hears of a kill, or of a store that stayed down. Any other error fails the soak.
        with suppress(sf.PeerError, sf.WorkerError, StorageError):
            self._loop(rank, saved, steps)

    def _loop(self, rank: int, saved: dict[str, Any], steps: Any) -> None:
        epochs = saved["epochs"]
        with sf.DataLoader2(JOBS[self.job]().collate(pad=-1), num_workers=self.workers) as loader:
            if saved["loader"]:
                loader.load_state_dict(saved["loader"])
            while self.last_epoch is None or len(epochs) - 1 <= self.last_epoch:
                for step, batch in enumerate(loader, 1):
                    epochs[-1] += self._step(batch, len(epochs), step)
                    if rank == 0:
                        steps.value += 1
                        if steps.value % self.save_every == 0:
                            self._save(epochs, loader)
                epochs.append([])
                if rank == 0:
                    self._save(epochs, loader)

    def _step(self, batch: dict[str, torch.Tensor], epoch: int, step: int) -> list[int]:
        """All ranks' ids, through a collective of the trainer's own, as gradients would go."""
        ids = batch["id"].tolist()
        rows = [row[mask].tolist() for row, mask in zip(batch["tokens"], batch["tokens_mask"], strict=True)]
        assert rows == list(map(tokens_of, ids)), "a record's content changed"
        gathered: list[Any] = [None] * self.ranks
        try:
            dist.all_gather_object(gathered, ((epoch, step), ids))
        except RuntimeError as error:
            raise sf.PeerError(str(error)) from error
        assert all(place == (epoch, step) for place, _ in gathered), "the ranks are out of step"
        return [number for _, share in gathered for number in share]

    def _save(self, epochs: list[list[int]], loader: sf.DataLoader2) -> None:
        partial = self.folder / "partial"
        partial.write_text(json.dumps({"epochs": epochs, "loader": loader.state_dict()}))
        partial.replace(self.folder / f"{self.job}.json")


def live(life: Life, choice: random.Random) -> str:
    """Run it, and say how it ended. Every process must then stop by itself."""
    steps = FORK.Value("i", -1, lock=False)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [FORK.Process(target=life.train, args=(rank, f"{folder}/store", steps)) for rank in range(life.ranks)]
        for rank in ranks:
            rank.start()
        try:
            ending, workers = ("finished", []) if life.last_epoch is not None else kill(ranks, steps, choice)
            wait_until(lambda: not any(rank.is_alive() for rank in ranks), f"a rank hangs in {life}")
            wait_until(lambda: not any(map(is_running, workers)), f"a worker was left behind by {life}")
        finally:
            for rank in ranks:
                rank.kill()
    assert all(rank.exitcode in (0, -9) for rank in ranks), f"a rank failed in {life}, {ending}"
    return ending


def kill(ranks: list[Any], steps: Any, choice: random.Random) -> tuple[str, list[psutil.Process]]:
    """One kill in ten comes before the first batch: in the listing, the sort or the resume."""
    step = 0 if choice.random() < 0.1 else choice.randint(1, 60)
    delay, victim, prefers_worker = choice.random() * (0.01 if step else 1), choice.choice(ranks), choice.random() < 0.5
    wait_until(lambda: steps.value >= step or not all(rank.is_alive() for rank in ranks), "the job makes no progress")
    time.sleep(delay)
    if not all(rank.is_alive() for rank in ranks):
        return "ended by the store", []
    workers = {rank: psutil.Process(rank.pid).children() for rank in ranks}
    is_worker = prefers_worker and bool(workers[victim])
    (workers[victim][0] if is_worker else victim).kill()
    return "worker killed" if is_worker else "rank killed", list(itertools.chain(*workers.values()))


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def wait_until(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.005)


def spoil(proxy: Proxy, choice: random.Random) -> None:
    """A few passing faults and, now and then, a store that goes down and stays down."""
    proxy.reset()
    for kind in choice.choices([500, 503, "cut", "stall"], [3, 3, 5, 1], k=choice.randint(0, 3)):
        proxy.fail(kind, spare=choice.randrange(12), after=choice.randrange(2000))
    if choice.random() < 0.02:
        proxy.fail(503, spare=choice.randrange(12), times=None)


def verify(life: Life) -> list[list[int]]:
    """The job's finished epochs, each of which holds every record once."""
    *finished, current = life.checkpoint()["epochs"]
    expected = Counter(n for n in range(RECORDS) if "filter" not in life.job or is_kept({"id": n}))
    for epoch, ids in enumerate(finished):
        lost, repeated = expected - Counter(ids), Counter(ids) - expected
        assert not lost and not repeated, f"epoch {epoch} of {life} lost {list(lost)} and repeated {list(repeated)}"
    assert not Counter(current) - expected, f"{life} repeated {list(Counter(current) - expected)}"
    return finished  # type: ignore[no-any-return]


def soak(kills: int, choice: random.Random, proxy: Proxy, folder: Path) -> Counter[str]:
    totals, sizes = Counter[str](), dict[str, int]()
    while totals["rank killed"] + totals["worker killed"] < kills:
        life = Life(choice.choice(list(JOBS)), folder, choice.randint(1, 4), choice.randint(0, 2), choice.randint(1, 5))
        spoil(proxy, choice)
        ending = live(life, random.Random(choice.random()))
        verify(life)
        totals[ending] += 1
        totals["store faults"] += sum(bool(request["fault"]) for request in proxy.requests())
        totals["resizes"] += sizes.get(life.job, life.ranks) != life.ranks
        sizes[life.job] = life.ranks
        print(f"{life.job}, {life.ranks} ranks x {life.workers} workers: {ending}", file=sys.stderr)
    proxy.reset()
    for job in JOBS:  # the epoch that was under way must come out whole too
        under_way = len(verify(Life(job, folder, 1, 0, 1)))
        live(life := Life(job, folder, 2, 1, 5, last_epoch=under_way), choice)
        epochs = verify(life)
        assert len(epochs) == under_way + 1, f"{life} did not finish its epoch"
        totals.update({"epochs verified": len(epochs), "records verified": sum(map(len, epochs))})
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    started = time.monotonic()
    torch.set_num_threads(1)
    with s3.s3_server() as server, Proxy(server.endpoint) as proxy, tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(s3.ISOLATED_ENVIRONMENT, AWS_ENDPOINT_URL=proxy.endpoint, GLOO_SOCKET_IFNAME="lo")
        os.environ.update(AWS_ACCESS_KEY_ID=s3.KEY, AWS_SECRET_ACCESS_KEY=s3.SECRET)
        os.environ.update(SHARDFLOW_STALL_SECONDS="1", SHARDFLOW_RETRY_SECONDS="4")
        server.filesystem().mkdir("soak")
        write_data()
        totals = soak(args.kills, random.Random(args.seed), proxy, Path(folder))
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(totals.items())))
    print(f"No record was lost or repeated, on {server.kind}, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
