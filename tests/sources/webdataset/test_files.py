import bz2
import gzip
import json
import lzma
import os
import pickle
import random
import shutil
import tarfile
from compression import zstd
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import webdataset

from shardflow import wire
from shardflow.block import concat
from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.sources.base import ReadOptions
from shardflow.sources.index import write_index
from shardflow.sources.webdataset import WebDatasetFiles
from shardflow.stages.decode import Decode
from shardflow.storage import FileChangedError
from tests.support.tars import numbered_members, tar_bytes, webdataset_samples

FIXTURES = Path(__file__).parent / "fixtures"


def units(source):
    return [range(start, stop) for start, stop in pairwise(source.bounds.tolist())]


def read_block(source, spans=None, meter=None, ahead_bytes=1):
    return concat(
        list(source.read(units(source) if spans is None else spans, ReadOptions(meter or Meter(), ahead_bytes)))
    )


def read(paths, meter=None, **options):
    return read_block(WebDatasetFiles(paths, **options).open(Meter()), meter=meter).records()


def write(path, members, compress=bytes, **options):
    path.write_bytes(compress(tar_bytes(members, **options)))
    return path


def indexed(paths, folder):
    write_index(WebDatasetFiles(paths), folder / "shards.index")
    return folder / "shards.index"


def keys(samples):
    return [sample["__key__"] for sample in samples]


def in_order(samples):
    return [list(sample.items()) for sample in samples]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Plain, empty and compressed shards of several buffers each, their index, and webdataset's samples."""
    folder = tmp_path_factory.mktemp("shards")
    paths = [
        write(folder / "0.tar", numbered_members(range(300), 9000)),
        write(folder / "1.tar", []),
        write(folder / "2.tgz", numbered_members(range(300, 900), 9000), gzip.compress),
        write(folder / "3.tar", numbered_members(range(900, 950), 50_000), format=tarfile.GNU_FORMAT),
        write(folder / "4.tar", numbered_members(range(950, 951), 700_000)),
    ]
    return folder, indexed(folder, folder), webdataset_samples(*paths)


@pytest.mark.parametrize("with_index", [False, True])
@pytest.mark.parametrize("ahead_bytes", [1, 1 << 27])
def test_samples_are_webdatasets(shards, with_index, ahead_bytes):
    folder, index, expected = shards
    source = WebDatasetFiles(folder, index=index if with_index else None).open(Meter())
    block = read_block(source, ahead_bytes=ahead_bytes)
    assert in_order(block.records()) == in_order(expected)
    assert (np.diff(block.positions) > 0).all()
    assert source.counted == source.exact == with_index
    assert 8000 < source.record_bytes < 20_000
    if with_index:
        assert block.positions.tolist() == list(range(source.bounds[-1]))


@pytest.mark.parametrize("seed", range(12))
def test_random_shards_give_webdatasets_samples_with_or_without_an_index(tmp_path, seed):
    rng, members = random.Random(seed), []
    for number in range(rng.randrange(1, 40)):
        key = rng.choice(["", "./", "v1.2/", "größe/語/", "d" * 120 + "/"]) + rng.choice(["", "k" * 200, "\udcff"])
        for field in rng.sample(["jpg", "CLS", "seg.png", "É", "", f"{number}.x"], rng.randint(1, 4)):
            members.append((f"{key}{number}.{field}", rng.randbytes(rng.choice([0, 5, 512, 90_000]))))
            members += rng.choice([[], [], [("README", b"x")], [("__meta__/a.json", b"{}")]])
    compress = rng.choice([bytes, bytes, lambda data: gzip.compress(data, 1)])
    path = write(tmp_path / "a.tar", members, compress, format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
    expected, index = webdataset_samples(path), indexed(path, tmp_path)
    assert in_order(read(path)) == in_order(read(path, index=index)) == in_order(expected)
    names = ("__key__", "__url__", "cls", "seg.png")
    chosen = [{name: value for name, value in sample.items() if name in names} for sample in expected]
    assert read(path, fields=["CLS", ".seg.png"]) == read(path, fields=["cls", "seg.png"], index=index) == chosen


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, zstd.compress])
def test_bzip2_xz_and_zstd_shards_are_read(tmp_path, compress):
    path = write(tmp_path / "a.tar", numbered_members(range(20)), compress)
    assert read(path) == read(path, index=indexed(path, tmp_path)) == webdataset_samples(path)


def test_equal_keys_in_two_shards_are_two_samples_and_dots_in_folders_are_no_extension(tmp_path):
    write(tmp_path / "a-08.tar", [("v1.2/a.seg.png", b"1"), ("n" * 200 + ".jpg", b"2"), ("0.jpg", b"3")])
    write(tmp_path / "a-09.tar", [("0.jpg", b"4")])
    for options in ({}, {"index": indexed(tmp_path, tmp_path)}):
        samples = read(f"{tmp_path}/a-{{08..09}}.tar", **options)
        assert keys(samples) == ["v1.2/a", "n" * 200, "0", "0"]
        assert samples[0] == {"__key__": "v1.2/a", "__url__": f"{tmp_path}/a-08.tar", "seg.png": b"1"}


@pytest.mark.parametrize("folder", ["", "./", "photos/"])
def test_macos_files_neither_become_samples_nor_split_them(tmp_path, folder):
    names = [".DS_Store", "._a.jpg", "a.jpg", "._a.txt", "a.txt"]
    [sample] = read(write(tmp_path / "a.tar", [(folder + name, name.encode()) for name in names]))
    assert (sample["__key__"], sample["jpg"], sample["txt"], len(sample)) == (folder + "a", b"a.jpg", b"a.txt", 4)


def test_a_folder_may_hold_other_files_beside_its_shards(tmp_path):
    for name in ("00000.parquet", "00000_stats.json", "00000.tar.idx", "README", "LICENSE"):
        (tmp_path / name).write_text("not a tar")
    for number, name in enumerate(["00000.tar", "00001.TGZ", "shard-2"]):
        write(tmp_path / name, numbered_members([number]))
    assert keys(read(tmp_path)) == ["000000", "000001", "000002"]


def test_a_read_starts_at_any_sample_and_fetches_a_plain_shard_only_from_there(shards):
    folder, _, expected = shards
    source = WebDatasetFiles(folder).open(Meter())
    positions = read_block(source).positions.tolist()
    for first, stop in [(1, 300), (299, 300), (300, 900), (301, 900), (899, 900), (949, 950)]:
        meter, end = Meter(), source.bounds[source.bounds.searchsorted(positions[first], "right")]
        block = read_block(source, [range(positions[first], end)], meter)
        assert block.records() == expected[first:stop] and block.positions.tolist() == positions[first:stop]
        if first in (299, 949):
            assert meter.counts["bytes_fetched"] < 70_000


def test_an_index_serves_any_spans_in_any_order(shards):
    folder, index, expected = shards
    source, rng = WebDatasetFiles(folder, index=index).open(Meter()), random.Random(0)
    assert np.bincount(source.files).tolist() == [4, 0, 1, 3, 1]
    for _ in range(12):
        spans = [unit[rng.randrange(len(unit)) :: rng.choice([1, 1, 2, 7])] for unit in rng.choices(units(source), k=5)]
        spans = [span[: rng.randint(1, len(span))] for span in spans]
        block = read_block(source, spans, ahead_bytes=rng.choice([1, 1 << 27]))
        positions = [position for span in spans for position in span]
        assert block.positions.tolist() == positions and block.records() == [expected[i] for i in positions]


def test_an_index_fetches_only_the_samples_and_fields_asked_for(shards):
    folder, index, _ = shards
    meter = Meter()
    read_block(WebDatasetFiles(folder, index=index).open(Meter()), [range(900, 920, 10)], meter)
    assert 100_000 < meter.counts["bytes_fetched"] < 110_000
    meter = Meter()
    assert len(read(folder / "3.tar", meter, index=index, fields=["cls"])) == 50
    assert meter.counts["bytes_fetched"] == 50 * 1024 and meter.seconds["read_webdataset"] > 0


def test_opening_reads_no_shard_and_a_first_block_reads_little(shards):
    meter = Meter()
    source = WebDatasetFiles(shards[0]).open(meter)
    assert not meter.counts["bytes_fetched"]
    next(source.read(units(source), ReadOptions(meter, 1)))
    assert meter.counts["bytes_fetched"] <= 256 << 10


def test_blocks_slice_take_join_and_travel_like_lists(shards):
    folder, _, expected = shards
    block = read_block(WebDatasetFiles(folder).open(Meter()))
    order = np.random.default_rng(0).integers(0, len(expected), 200)
    for whole in (block, block.compact(), wire.decode(wire.pack(block))):
        assert whole.take(order).records() == [expected[i] for i in order]
        assert whole.take(order).positions.tolist() == block.positions[order].tolist()
        assert concat([whole.slice(290, 310), whole.take(order[:1])]).records() == [
            *expected[290:310],
            expected[order[0]],
        ]
        for empty in (whole.slice(5, 5), whole.take(order[:0])):
            assert empty.records() == wire.decode(wire.pack(empty)).records() == empty.compact().records() == []
            assert not len(empty.column("cls"))
    assert len(wire.pack(block.slice(10, 20))) < 10 * 10_000 and block.slice(10, 20).nbytes < 10 * 15_000
    for name in ("__key__", "__url__", "cls"):
        assert block.column(name).to_pylist() == [sample[name] for sample in expected]
    with pytest.raises(KeyError, match=r"sample '000000' of .*0\.tar has no field 'label'"):
        block.column("label")


def test_a_block_of_a_few_small_fields_lets_the_rest_of_the_shard_go(shards):
    block = read_block(WebDatasetFiles(shards[0], fields=["cls"]).open(Meter()))
    assert block.files.members.table.get_total_buffer_size() < 100 * len(block)


def test_blocks_decode_as_their_records_do(tmp_path):
    members = [*numbered_members(range(5)), ("x.txt", b"only"), ("y.json", b"[[1, 2], [3, 4]]"), ("z.cls", b"?")]
    path = write(tmp_path / "a.tar", members)
    block = read_block(WebDatasetFiles(path).open(Meter()))
    expected = list(map(webdataset.autodecode.Decoder([]), webdataset_samples(path)[:-1]))
    assert in_order(next(Decode().apply(block.slice(0, 7))).records()) == in_order(expected)
    assert next(Decode(on_error="skip").apply(block)).records() == expected
    with pytest.raises(CorruptDataError, match=r"field 'cls' of sample 'z' in .*a\.tar"):
        next(Decode().apply(block))
    assert not Decode().pays_to_send(block)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_truncated_shard_is_an_error_or_is_counted_and_never_gives_half_a_sample(tmp_path, compress, caplog):
    whole = write(tmp_path / "a.tar", numbered_members(range(3)), compress)
    data, expected = whole.read_bytes(), webdataset_samples(whole)
    after = webdataset_samples(write(tmp_path / "b.tar", numbered_members([9])))
    for cut in range(0, 9 * 1024 + 1024, 256) if compress is bytes else range(0, len(data), 19):
        whole.write_bytes(data[:cut])
        with pytest.raises(CorruptDataError, match=r"a\.tar is truncated: it ends at offset \d+"):
            read(tmp_path)
        meter = Meter()
        samples = read(tmp_path, meter, on_error="skip")
        assert samples == expected[: len(samples) - 1] + after and meter.counts["skipped"] == 1
        assert WebDatasetFiles(tmp_path).open(Meter()).record_bytes >= 1
    assert len(samples) == 3 and "a.tar is truncated" in caplog.text
    with pytest.raises(CorruptDataError):
        write_index(WebDatasetFiles(tmp_path, on_error="skip"), tmp_path / "a.index")


def test_skipping_a_shard_that_is_corrupt_early_goes_on_with_the_next(tmp_path):
    data = tar_bytes(numbered_members(range(100), 9000))
    (tmp_path / "a.tar").write_bytes(b"?" + data[1:])
    write(tmp_path / "b.tar", numbered_members([7]))
    assert keys(read(tmp_path, on_error="skip")) == ["000007"]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_scattered_files_are_an_error_and_never_half_samples(tmp_path, on_error):
    path = write(tmp_path / "a.tar", [(name, b"x") for name in ("1.jpg", "2.jpg", "1.txt", "2.txt")])
    source = WebDatasetFiles(path, on_error=on_error).open(Meter())
    with pytest.raises(ValueError, match=r"a\.tar: the files of sample '1' are not next to each other"):
        next(source.read(units(source), ReadOptions()))


def test_the_last_file_of_a_shard_cannot_be_a_half_sample_either(tmp_path):
    source = WebDatasetFiles(write(tmp_path / "a.tar", [("1.jpg", b""), ("2.jpg", b""), ("1.txt", b"")])).open(Meter())
    with pytest.raises(ValueError, match="sample '1' are not next to each other"):
        next(source.read(units(source), ReadOptions()))


def test_whole_samples_may_share_a_key(tmp_path):
    path = write(tmp_path / "a.tar", [("1.txt", b"a"), ("2.txt", b"b"), ("1.txt", b"c")])
    assert read(path) == webdataset_samples(path)
    source = WebDatasetFiles(path, index=indexed(path, tmp_path)).open(Meter())
    assert [sample["txt"] for sample in read_block(source, [range(0, 3, 2)]).records()] == [b"a", b"c"]


@pytest.mark.parametrize("again", ["2.TXT", "2.__key__"])
def test_a_repeated_field_spoils_only_its_sample(tmp_path, again):
    path = write(tmp_path / "a.tar", [(name, b"x") for name in ("1.txt", "2.txt", again, "3.txt", "4.txt")])
    with pytest.raises(CorruptDataError, match=r"a\.tar is corrupt: sample '2' has field .* twice, at offset 2048"):
        read(path)
    meter = Meter()
    assert keys(read(path, meter, on_error="skip")) == ["1", "3", "4"] and meter.counts["skipped"] == 1


@pytest.fixture
def copy_with_index(tmp_path):
    """Makes a data set and its index, and copies both: only the content can show that a copy is not the same."""

    def make(compress):
        (tmp_path / "first").mkdir()
        write(tmp_path / "first/a.tar", numbered_members(range(20)), compress)
        indexed(tmp_path / "first", tmp_path / "first")
        shutil.copytree(tmp_path / "first", tmp_path / "copy")
        return tmp_path / "copy/a.tar", tmp_path / "copy/shards.index"

    return make


def test_with_an_index_a_damaged_header_costs_one_sample(copy_with_index):
    path, index = copy_with_index(bytes)
    data = path.read_bytes()
    offset = data.index(b"000011.cls")
    path.write_bytes(data.replace(b"000011.cls", b"000011.clz"))
    with pytest.raises(CorruptDataError, match=rf"a\.tar is corrupt: no valid tar header at offset {offset}$"):
        read(path, index=index)
    meter = Meter()
    assert keys(read(path, meter, index=index, on_error="skip")) == [f"{n:06d}" for n in range(20) if n != 11]
    assert meter.counts["skipped"] == 1


def test_with_an_index_the_samples_lost_in_a_compressed_shard_are_counted(copy_with_index):
    path, index = copy_with_index(gzip.compress)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    meter = Meter()
    assert read(path, meter, index=index, on_error="skip") == [] and meter.counts["skipped"] == 20


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
def test_an_index_notices_another_shard_of_the_same_size(copy_with_index, compress):
    path, index = copy_with_index(compress)
    size = path.stat().st_size
    assert write(path, numbered_members(range(700, 720)), compress).stat().st_size == size
    with pytest.raises(FileChangedError, match=r"a\.tar changed .* holds other files"):
        read(path, index=index, on_error="skip")


def test_an_index_of_version_1_is_read():
    samples = read(None, index=FIXTURES / "v1.index", fields=["json"])
    assert [json.loads(sample["json"])["id"] for sample in samples] == list(range(6))


@pytest.mark.parametrize("with_index", [False, True])
def test_the_fingerprint_survives_a_copy_and_a_refresh_sees_a_rewrite(tmp_path, with_index):
    def files(folder):
        return WebDatasetFiles(folder, index=folder / "shards.index" if with_index else None)

    (folder := tmp_path / "first").mkdir()
    write(folder / "a.tar", numbered_members([0]))
    indexed(folder, folder)
    original = files(folder)
    before = original.open(Meter())
    assert files(shutil.copytree(folder, tmp_path / "copy")).open(Meter()).fingerprint == before.fingerprint
    assert original.open(Meter(), refresh=True) is before
    assert read_block(pickle.loads(pickle.dumps(original)).open(Meter())).records() == read(folder)

    os.utime(write(folder / "a.tar", numbered_members([7])), (1, 1))
    indexed(folder, folder)
    assert original.open(Meter()) is before
    after = original.open(Meter(), refresh=True)
    assert after.fingerprint != before.fingerprint and after.revision != before.revision


def test_misuse_is_explained_and_no_command_runs(tmp_path):
    with pytest.raises(ValueError, match="runs no `pipe:` commands"):
        WebDatasetFiles(f"pipe:touch {tmp_path}/ran")
    with pytest.raises(TypeError, match="fields must be a list"):
        WebDatasetFiles(tmp_path, fields="jpg")
    with pytest.raises(ValueError, match="on_error must be"):
        WebDatasetFiles(tmp_path, on_error="warn")
    with pytest.raises(FileNotFoundError, match="no files match"):
        read(tmp_path)


def test_arguments_show_no_secret():
    files = WebDatasetFiles("http://me:hunter2@127.0.0.1/a.tar?sig=hunter2", storage_options={"secret": "hunter2"})
    assert repr(files) == "read_webdataset('http://127.0.0.1/a.tar')" and "hunter2" not in files.options


def test_a_scattered_file_is_found_after_many_chunks_of_rising_keys(tmp_path):
    members = [(f"{number:04}.bin", bytes(9000)) for number in range(200)]
    with pytest.raises(ValueError, match="sample '0003' are not next to each other"):
        read(write(tmp_path / "a.tar", [*members, ("0003.txt", b"late")]))


def test_files_of_any_size_come_whole_over_the_ends_of_chunks(tmp_path):
    rng = random.Random(0)
    members = [(f"{number:04}.bin", rng.randbytes(int(2 ** rng.uniform(0, 19)))) for number in range(300)]
    path = write(tmp_path / "a.tar", members)
    assert read(path) == webdataset_samples(path)
