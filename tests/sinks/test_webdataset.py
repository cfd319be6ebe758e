import gzip
import os
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from shardflow.block import Objects
from shardflow.distributed.peers import Peers
from shardflow.sinks import write_webdataset
from shardflow.sinks.webdataset import _header
from shardflow.sources.webdataset import WebDatasetFiles
from tests.support.parquet import blocks_of, records_of

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def write(folder, samples, **options):
    return write_webdataset([Objects([sample]) for sample in samples], folder, Peers.alone(), **options)


def without_urls(samples):
    return [{k: v for k, v in sample.items() if k not in ("__url__", "__local_path__")} for sample in samples]


def oracle(urls):
    return without_urls(webdataset.WebDataset(urls, shardshuffle=False))


def test_samples_read_back_equal_and_can_be_copied(tmp_path):
    keys = ["a", "v1.2/b", "x" * 200, "ünï/cødé", "a"]
    samples = [
        {"__key__": key, "seg.png": bytes(511 + number), "txt": b"", "_note": b"n", "json.gz": gzip.compress(b"1")}
        for number, key in enumerate(keys)
    ]
    urls = write(tmp_path / "a", samples, max_file_bytes=12_000)
    assert len(urls) > 1 and all(os.path.getsize(url) <= 12_000 for url in urls)
    assert oracle(urls) == without_urls(records_of(WebDatasetFiles(tmp_path / "a"))) == samples
    assert oracle(write_webdataset(blocks_of(WebDatasetFiles(urls)), tmp_path / "b", Peers.alone())) == samples


def test_values_are_encoded_as_webdatasets_writer_encodes_them(tmp_path):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    sample = {"__key__": "a", "cls": 3, "txt": "é", "json": {"a": [1]}, "npy": pixels, "png": pixels}
    sample["jpg"] = Image.fromarray(pixels)
    with webdataset.TarWriter(str(tmp_path / "theirs.tar")) as writer:
        writer.write(sample)
    tensors = {"cls": torch.tensor(3), "npy": torch.from_numpy(pixels), "json": {"a": torch.tensor([1])}}
    for name, ours in ("plain", sample), ("tensors", sample | tensors):
        assert oracle(write(tmp_path / name, [ours])) == oracle([str(tmp_path / "theirs.tar")])


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"__key__": "a", "txt": "1"}, {"__key__": "a", "cls": 2}], "read back as one"),
        ([{"__key__": "a.b", "txt": "1"}], "not read back as themselves"),
        ([{"__key__": "", "txt": "1"}], "not read back as themselves"),
        ([{"__key__": "a\0b", "txt": "1"}], "not read back as themselves"),
        ([{"__key__": "__meta__/a", "txt": "1"}], "not read back as themselves"),
        ([{"__key__": "a", "x/y.txt": "1"}], "not read back as themselves"),
        ([{"__key__": "a", "TXT": "1"}], "lower-case"),
        ([{"__key__": "a"}], "no fields"),
        ([{"txt": "1"}], "__key__"),
        ([{"__key__": "a", "pyd": [1]}], "pickled"),
        ([{"__key__": "a", "npy": np.array([{}])}], "field 'npy' of sample 'a'"),
        ([{"__key__": "a", "cls": 1.5}], "field 'cls' of sample 'a'"),
        ([{"__key__": "a", "label": 1}], "no encoder"),
    ],
)
def test_samples_that_would_not_read_back_are_refused(tmp_path, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write(tmp_path, samples)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "size"), [("a.b", 0), ("x" * 100, 1 << 30), ("dir/~.txt", 513)])
def test_headers_are_tarfiles(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    assert _header(name, size) == info.tobuf()


def test_no_samples_make_an_empty_data_set(tmp_path):
    write(tmp_path, [])
    assert records_of(WebDatasetFiles(tmp_path)) == []
