import gzip
from itertools import pairwise

import pytest

from shardflow.block import concat
from shardflow.meter import Meter
from shardflow.sources.base import ReadOptions
from shardflow.sources.index import write_index
from shardflow.sources.webdataset import WebDatasetFiles
from shardflow.storage import StorageError
from tests.support.tars import numbered_members, tar_bytes, webdataset_samples


@pytest.fixture
def stored(bucket, tmp_path):
    """The URL of a plain and a compressed shard, and their samples."""
    (tmp_path / "a.tar").write_bytes(tar_bytes(numbered_members(range(40), 20_000)))
    (tmp_path / "b.tgz").write_bytes(gzip.compress(tar_bytes(numbered_members(range(40, 80), 20_000)), 0))
    url = bucket.upload(tmp_path)
    samples = webdataset_samples(tmp_path / "a.tar", tmp_path / "b.tgz")
    return url, [sample | {"__url__": sample["__url__"].replace(str(tmp_path), url)} for sample in samples]


def read(files, meter):
    source = files.open(meter)
    spans = [range(start, stop) for start, stop in pairwise(source.bounds.tolist())]
    return concat(list(source.read(spans, ReadOptions(meter, 1)))).records()


@pytest.mark.parametrize("with_index", [False, True])
def test_cut_bodies_and_503s_change_no_sample(bucket, stored, with_index):
    url, expected = stored
    index = f"{bucket.url}/shards.index" if with_index else None
    if index:
        write_index(WebDatasetFiles(url, storage_options=bucket.options), index)
    for shard in ("a.tar", "b.tgz"):
        bucket.proxy.fail("cut", match=shard, after=70_001)
        bucket.proxy.fail(503, match=shard)
    assert read(WebDatasetFiles(url, index=index, storage_options=bucket.options), Meter()) == expected
    assert sum(bool(request["fault"]) for request in bucket.proxy.requests()) == 4


def test_a_lasting_network_fault_is_never_skipped(impatient, bucket, stored):
    bucket.proxy.fail(503, match="b.tgz", spare=1, times=None)
    meter = Meter()
    with pytest.raises(StorageError, match=r"b\.tgz"):
        read(WebDatasetFiles(stored[0], storage_options=bucket.options, on_error="skip"), meter)
    assert not meter.counts["skipped"]
