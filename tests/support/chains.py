"""Random chains, each with the plain-list Python that says what it must deliver."""

import json
import random
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shardflow as sf
from shardflow.sources.index import write_index
from shardflow.sources.webdataset import WebDatasetFiles
from tests.support.tars import tar_bytes


def make_rows(count, seed=0):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 8) for _ in range(count)]
    return [{"id": i, "key": rng.randrange(7), "tokens": [i] * n} for i, n in enumerate(lengths)]


def write_rows(folder, rows, sizes, row_group_size=7):
    """Parquet files of these sizes; the last takes the rest."""
    folder.mkdir(exist_ok=True, parents=True)
    schema = pa.schema({"id": pa.int64(), "key": pa.int64(), "tokens": pa.list_(pa.int64())})
    start = 0
    for number, size in enumerate([*sizes, len(rows)]):
        table = pa.Table.from_pylist(rows[start : start + size], schema)
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=row_group_size)
        start += size
    return str(folder)


def bump(row):
    return {**row, "key": row["key"] + 1}


def noisy(row):
    return {**row, "noise": (random.random(), np.random.rand(), torch.rand(()).item())}


def keep(row):
    return row["id"] % 5 < 3


def keep_early(row):
    return row["id"] % 64 < 20


def repeat(row):
    return ({**row, "id": row["id"] + 10_000 * copy} for copy in range(row["id"] % 3))


def reverse_key(rows):
    return [{**row, "key": -row["key"]} for row in rows]


def row_length(row):
    return len(row["tokens"])


def quiet(row):
    return {name: value for name, value in row.items() if name != "noise"}


# Each stage: how to add it to a pipe, and the same on a list.
PER_RECORD = {
    "bump": (lambda dp: dp.map(bump), lambda rows: [bump(row) for row in rows]),
    "noisy": (lambda dp: dp.map(noisy), list),
    "keep": (lambda dp: dp.filter(keep), lambda rows: [row for row in rows if keep(row)]),
    "keep_early": (lambda dp: dp.filter(keep_early), lambda rows: [row for row in rows if keep_early(row)]),
    "repeat": (lambda dp: dp.flatmap(repeat), lambda rows: [copy for row in rows for copy in repeat(row)]),
    "map_batches": (lambda dp: dp.map_batches(reverse_key, 3), reverse_key),
}
REGROUPING = {
    "rebatch": (lambda dp: dp.batch(3).unbatch(), list),
    "cycle": (lambda dp: dp.cycle(2), lambda rows: rows * 2),
}


@dataclass
class Chain:
    """`steps` are names from the tables above, or shard, contiguous, shuffle, sort, interleave, header."""

    source: str
    count: int
    steps: list
    batching: str | None
    size: int
    ending: list = field(default_factory=list)

    @classmethod
    def random(cls, seed):
        rng = random.Random(seed)
        some = lambda names, most: rng.sample(sorted(names), rng.randint(0, most))  # noqa: E731
        before = some([*PER_RECORD, *REGROUPING, "shuffle", "header"], 2)
        after = some([*PER_RECORD, *REGROUPING, "shuffle", "sort", "interleave"], 3)
        if "header" in before:  # the first records of a shuffle have no oracle
            before = [step for step in before if step != "shuffle"]
        shard = "contiguous" if set(before) <= {"bump", "noisy", "shuffle"} and rng.random() < 0.2 else "shard"
        source = rng.choice(["list", "parquet", "parquet", "filtered", "concat", "mix", "tar", "indexed tar"])
        if source in ("mix", "filtered", "concat", "tar"):
            shard, before = "shard", [step for step in before if step != "header" or source != "mix"]
        batching = rng.choice([None, "batch", "batch", "tokens"])
        ending = some(["shuffle", "map"], 2) if batching else []
        return cls(
            source, rng.choice([0, 2, 23, 64, 97, 150]), [*before, shard, *after], batching, rng.randint(2, 7), ending
        )

    def write(self, folder):
        write_rows(folder / f"rows-{self.count}", make_rows(self.count), [40, 3, 0])
        if "tar" in self.source:
            members = [(f"{row['id']}.json", json.dumps(row).encode()) for row in make_rows(self.count)]
            for number, (start, stop) in enumerate([(0, 40), (40, 43), (43, None)]):
                (folder / f"{number}.tar").write_bytes(tar_bytes(members[start:stop]))
            write_index(WebDatasetFiles(f"{folder}/*.tar"), folder / "index")

    def pipe(self, folder):
        rows, path = make_rows(self.count), str(folder / f"rows-{self.count}")
        if self.source in ("concat", "mix"):
            parts = sf.read_parquet(path), sf.IterableWrapper(self._more_rows())
            dp = sf.mix(parts, [3, 1]) if self.source == "mix" else parts[0].concat(parts[1])
        elif "tar" in self.source:
            samples = sf.read_webdataset(f"{folder}/*.tar", index=None if self.source == "tar" else folder / "index")
            dp = samples.decode().map(lambda sample: sample["json"])
        elif self.source == "list":
            dp = sf.IterableWrapper(rows)
        else:
            dp = sf.read_parquet(path, filters=[("key", "!=", 3)] if self.source == "filtered" else None)
        others = {
            "shard": lambda dp: dp.sharding_filter(),
            "contiguous": lambda dp: dp.sharding_filter(contiguous=True),
            "shuffle": lambda dp: dp.shuffle(buffer_size=16),
            "sort": lambda dp: dp.global_sort("key"),
            "interleave": lambda dp: dp.global_sort(lambda row: row["key"], descending=True, layout="interleaved"),
            "header": lambda dp: dp.header(41),
        }
        for step in self.steps:
            dp = others[step](dp) if step in others else (PER_RECORD | REGROUPING)[step][0](dp)
        if self.batching:
            length = "tokens" if self.size % 2 else row_length
            dp = dp.batch(self.size) if self.batching == "batch" else dp.batch_by_tokens(self.budget, length)
        for step in self.ending:
            dp = dp.shuffle(buffer_size=5) if step == "shuffle" else dp.map(lambda rows: [noisy(row) for row in rows])
        return dp

    @property
    def budget(self):
        return 8 * self.size

    def _more_rows(self):
        return [{**row, "id": row["id"] + 1000} for row in make_rows(11, seed=1)]

    def _rows(self):
        rows = make_rows(self.count)
        if self.source == "filtered":
            return [row for row in rows if row["key"] != 3]
        return rows + self._more_rows() if self.source in ("concat", "mix") else rows

    def records(self):
        """What all ranks together must deliver, in some order."""
        rows = self._rows()
        for step in self.steps:
            if step in PER_RECORD | REGROUPING:
                rows = (PER_RECORD | REGROUPING)[step][1](rows)
            elif step == "header":
                rows = rows[:41]
        return rows

    def shares(self, ranks):
        """Each rank's records in order, or None where the contract leaves the order open."""
        sorts = {"sort", "interleave"} & set(self.steps)
        if (
            "shuffle" in self.steps + self.ending
            or self.source == "mix"
            or (self.source in ("filtered", "tar") and not sorts)
        ):
            return None
        if sorts and {"rebatch", "cycle", "map_batches"} & set(self.steps):
            return None
        # Ties go by source position, so a sort sees the records as one list, however they were dealt.
        shares = [self._rows()]
        for step in self.steps:
            if step in PER_RECORD | REGROUPING:
                shares = [(PER_RECORD | REGROUPING)[step][1](rows) for rows in shares]
            elif step == "header":
                shares = [shares[0][:41]]
            elif step in sorts:
                shares = [sorted(shares[0], key=lambda row: row["key"], reverse=step == "interleave")]
            elif not sorts:
                shares = deal(shares[0], ranks, step == "contiguous")
        if not sorts:
            return shares
        last_sort = max(self.steps.index(step) for step in sorts)
        if last_sort < len(self.steps) - 1 and {"keep", "keep_early", "repeat"} & set(self.steps[last_sort:]):
            return None
        return deal(shares[0], ranks, self.steps[last_sort] == "sort")


def deal(rows, ranks, contiguous):
    strided = [rows[rank::ranks] for rank in range(ranks)]
    if not contiguous:
        return strided
    rest = iter(rows)
    return [[next(rest) for _ in share] for share in strided]


def canonical(rows):
    return sorted((row["id"], row["key"], tuple(row["tokens"])) for row in rows)
