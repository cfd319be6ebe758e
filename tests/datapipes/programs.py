"""Programs for torchdata 0.9. The tests run this file as it is, and again with the package's name replaced.

Each program takes the data folder and returns a pipe. Run as a script, it saves every result in a pickle.
"""

import hashlib
import json
import os
import pickle
import sys
import warnings

import torch
import torch.distributed as dist
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph_settings import apply_sharding
from torchdata.dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)
from torchdata.dataloader2.adapter import Shuffle
from torchdata.datapipes import functional_datapipe
from torchdata.datapipes import iter as pipes
from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe

warnings.filterwarnings("ignore", "(Lambda|Local) function")


class Numbers(IterDataPipe):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        yield from range(self.count)


@functional_datapipe("with_neighbour")
class WithNeighbour(IterDataPipe):
    def __init__(self, source, distance=1):
        self.source, self.distance = source, distance

    def __iter__(self):
        for number in self.source:
            yield number, number + self.distance


def decode(member):
    path, stream = member
    return path, json.load(stream) if path.endswith(".json") else stream.read().decode()


def read_fields(sample):
    return {name: value if name == "__key__" else value.read() for name, value in sample.items()}


def digest(pair):
    return pair[0], hashlib.sha1(pair[1].read()).hexdigest()


def double(number):
    return 2 * number


def twice(number):
    return [number, -number - 1]


def alone(number):
    return [number]


def is_even(number):
    return number % 2 == 0


def parity(number):
    return number % 2


def tens(number):
    return number // 10


def word(number):
    return "x" * (number * 7919 % 23) + str(number)


def as_row(number):
    return {"id": number, "word": word(number)}


def by_length(bucket):
    return sorted(bucket, key=len)


def doubled_batch(numbers):
    return list(map(double, numbers))


def tars(folder):
    return IterableWrapper([f"{folder}/{number}.tar" for number in range(4)]).sharding_filter()


def listed(folder, mask):
    return FileLister(folder, mask).sharding_filter()


def numbers(count=48):
    return IterableWrapper(range(count)).sharding_filter()


def forked(source):
    left, right = source.fork(2)
    return left.map(double).zip(right.flatmap(alone))


def demuxed(source):
    even, odd = source.flatmap(twice).demux(2, parity)
    return even.map(double).mux(odd)


def unzipped_and_joined(source):
    even, odd = source.demux(2, parity)
    return even.map(double).concat(odd)


# Their order is fixed, and each record is the same however the work is dealt.
RECORDS = {
    "webdataset": lambda d: tars(d).open_files_by_fsspec("rb").load_from_tar().map(decode).webdataset(),
    "webdataset_streams": lambda d: tars(d).open_files(mode="b").load_from_tar().webdataset().map(read_fields),
    "tar_gz": lambda d: listed(d, "*.tar.gz").open_files("b").decompress().load_from_tar().map(decode),
    "tar_classes": lambda d: pipes.WebDataset(
        pipes.Mapper(pipes.TarArchiveLoader(pipes.FileOpener(listed(d, "*.tar"), "b")), decode)
    ),
    "csv": lambda d: listed(d, "*.csv").open_files(encoding="utf-8").parse_csv(skip_lines=1, as_tuple=True),
    "csv_dicts": lambda d: pipes.FileOpener(FileLister(d, "*.csv"), "b").parse_csv_as_dict().sharding_filter(),
    "csv_paths": lambda d: pipes.CSVParser(pipes.FSSpecFileOpener(listed(d, "*.csv")), return_path=True),
    "lines": lambda d: listed(d, "*.txt").open_files("b").readlines(),
    "gzip_lines": lambda d: (
        listed(d, "*.txt.gz").open_files("b").decompress().readlines(decode=True, return_path=False, skip_lines=1)
    ),
    "json": lambda d: listed(d, "*.json").open_files().parse_json_files(),
    "held_files": lambda d: listed(d, "*.tar").open_files("b").cycle(1).prefetch(2).map(digest),
    "flatmap": lambda d: Numbers(48).sharding_filter().flatmap(twice).map(double).filter(is_even),
    "map_batches": lambda d: pipes.BatchMapper(numbers(), doubled_batch, 5).set_length(48),
    "header_cycle": lambda d: pipes.Cycler(pipes.Header(Numbers(99), 12), 2).enumerate(3).sharding_filter(),
    "own_stage": lambda d: numbers().map(double).with_neighbour(distance=3).map(sum),
    "fork": lambda d: forked(numbers(4000)),
    "demux_mux": lambda d: demuxed(numbers()),
    "demux_concat": lambda d: unzipped_and_joined(numbers()),
    "zip": lambda d: numbers().zip(Numbers(48).sharding_filter().map(word)),
    "dispatch": lambda d: (
        Numbers(48)
        .sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
        .sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
        .map(double)
    ),
}
# Their order is random.
SHUFFLED = {
    "listed_by_fsspec": lambda d: (
        IterableWrapper([d]).list_files_by_fsspec(masks="*.tar").shuffle().sharding_filter().open_files_by_fsspec("rb")
    ).map(digest),
    "shuffled_members": lambda d: tars(d).open_files("b").load_from_tar().shuffle().map(decode),
    "shuffle_then_own_stage": lambda d: IterableWrapper(range(48)).shuffle().with_neighbour().sharding_filter(),
    "multiplexer": lambda d: pipes.SampleMultiplexer({numbers(): 3, Numbers(24).sharding_filter().map(word): 1}, 0),
    "bucketbatch_random": lambda d: numbers().bucketbatch(4, batch_num=3).unbatch(),
}
# Which records share a batch depends on how they are dealt.
BATCHES = {
    "bucketbatch": lambda d: numbers().map(word).bucketbatch(4, batch_num=3, sort_key=by_length),
    "tokens": lambda d: numbers(300).map(word).max_token_bucketize(50, min_len=2, max_len=22, buffer_size=16),
    "padded_tokens": lambda d: pipes.MaxTokenBucketizer(Numbers(300).map(word), 60, include_padding=True),
    "columnar": lambda d: numbers().map(as_row).batch(5).rows2columnar().map(dict),
    "named_columns": lambda d: numbers().with_neighbour().batch(5).rows2columnar(["a", "b"]).map(dict),
    "groupby": lambda d: numbers().groupby(tens),
    "collate": lambda d: numbers().batch(5).collate().map(torch.Tensor.tolist),
}


def run(pipe, service=None, adapter=None):
    with DataLoader2(pipe, adapter, service) as loader:
        return [list(item) if isinstance(item, list) else item for item in loader]


def tag_with_worker(pipe, info):
    return pipe.map(lambda number: (info.num_workers, info.worker_id, number))


def keep_own_part(pipe, info):
    return pipe.filter(lambda number: number % info.num_workers == info.worker_id)


def set_offset(pipe, info, seed_generator):
    pipe.distance = 100 + info.worker_id
    return pipe


class OddOnes(ReadingServiceInterface):
    calls = []  # noqa: RUF012 (torchdata copies the service)

    def initialize(self, datapipe):
        self.calls.append("initialize")
        return apply_sharding(datapipe, 2, 1)

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        self.calls.append(type(seed_generator.generate_shared_seed()).__name__)
        return lambda pipe: pipe.map(double)

    def finalize(self):
        self.calls.append("finalize")


def own_service():
    OddOnes.calls.clear()
    with DataLoader2(numbers(8), reading_service=OddOnes()) as loader:
        epochs = [list(loader), list(loader)]
    return epochs, OddOnes.calls[OddOnes.calls.index("initialize") :]  # torchdata also finalises a spare copy


def limited():
    with DataLoader2(numbers(8), reading_service=MultiProcessingReadingService(1)) as loader:
        iterator, parts = iter(loader), []
        iterator.limit(3)
        for _ in range(3):
            parts.append(list(iterator))
            iterator.resume()
    return parts


def seeded():
    with DataLoader2(Numbers(40).shuffle().sharding_filter(), None, MultiProcessingReadingService(2)) as loader:
        orders = []
        for seed in 1, 2, 1:
            loader.seed(seed)
            orders.append(list(loader))
    return orders[0] == orders[2], orders[0] == orders[1], sorted(orders[1])


FEATURES = {
    "init_fn": lambda: run(numbers(8), MultiProcessingReadingService(2, worker_init_fn=tag_with_worker)),
    "init_fn_here": lambda: run(numbers(8), InProcessReadingService(init_fn=tag_with_worker)),
    "init_fn_deals": lambda: run(Numbers(8), MultiProcessingReadingService(2, worker_init_fn=keep_own_part)),
    "reset_fn": lambda: run(
        WithNeighbour(numbers(8)), MultiProcessingReadingService(2, worker_prefetch_cnt=0, worker_reset_fn=set_offset)
    ),
    "own_service": own_service,
    "limit": limited,
    "seed": seeded,
    "shuffle_off": lambda: run(IterableWrapper(range(20)).shuffle().with_neighbour().shuffle(), None, Shuffle(False)),
    "lengths": lambda: [
        len(numbers().header(5)),
        len(numbers().cycle(2).enumerate()),
        len(Numbers(3).set_length(7)),
        len(numbers().batch(5).rows2columnar()),
        len(pipes.SampleMultiplexer({numbers(3): 1, numbers(4): 2})),
    ],
}
WAYS = {
    "plain loop": lambda pipe: [list(item) if isinstance(item, list) else item for item in pipe],
    "no service": run,
    "in process": lambda pipe: run(pipe, InProcessReadingService()),
    "1 worker": lambda pipe: run(pipe, MultiProcessingReadingService(1)),
    "2 workers": lambda pipe: run(pipe, MultiProcessingReadingService(2)),
}
RANK_WAYS = {
    "ranks": lambda pipe: run(pipe, DistributedReadingService()),
    "ranks and workers": lambda pipe: run(
        pipe, SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(2))
    ),
}
PROGRAMS = RECORDS | SHUFFLED | BATCHES
# torchdata takes about a second to start and stop workers, so it runs only some programs in them.
IN_WORKERS = "webdataset", "flatmap"
ON_RANKS = "webdataset", "csv_dicts", "own_stage", "zip"


def on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
    results = {name: RANK_WAYS["ranks"](PROGRAMS[name](folder)) for name in ON_RANKS}
    gathered = [None, None]
    dist.all_gather_object(gathered, results)
    return gathered


if __name__ == "__main__":
    folder = sys.argv[1]
    results = {name: WAYS["plain loop"](program(folder)) for name, program in PROGRAMS.items()}
    results["2 workers"] = {name: WAYS["2 workers"](PROGRAMS[name](folder)) for name in IN_WORKERS}
    results["features"] = {name: feature() for name, feature in FEATURES.items()}
    if os.fork() == 0:
        on_rank(1, folder)
        os._exit(0)
    results["ranks"] = on_rank(0, folder)
    with open(sys.argv[2], "wb") as file:
        pickle.dump(results, file)
