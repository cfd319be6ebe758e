import gzip
import io
import json
import pickle
import struct
import zlib

import msgpack
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from webdataset import autodecode, writer

from shardflow import threads
from shardflow.block import Columns, Objects, concat
from shardflow.errors import CorruptDataError
from shardflow.stages import decoders
from shardflow.stages.decode import Decode


def decode(records, **options):
    return concat(list(Decode(**options).apply(Objects(records)))).records()


def decode_one(field, data, **options):
    return decode([{"__key__": "k7", "__url__": "shard.tar", field: data}], **options)[0][field]


def picture(width=90, height=60, mode="RGB", format="JPEG", **options):
    rng = np.random.default_rng(width)
    smooth = Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    grainy = (np.asarray(smooth) + rng.integers(-20, 21, (height, width, 1))).clip(0, 255).astype(np.uint8)
    out = io.BytesIO()
    Image.fromarray(grainy).convert(mode).save(out, format, **options)
    return out.getvalue()


def with_pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def test_fields_decode_as_in_webdataset():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    sample = {
        "__key__": "a.json",
        **dict.fromkeys(["txt", "text", "transcript", "en.txt"], "größe".encode()),
        **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], b" -12\n"),
        **dict.fromkeys(["json", "jsn"], b'{"a": [1, 2.0, null]}'),
        **dict.fromkeys(["mp", "msg"], msgpack.packb({"a": [1, b"2", "3", 0.5, None]})),
        "npy": writer.numpy_dumps(array),
        "npz": writer.numpy_npz_dumps({"x": array}),
        "ten": bytes(writer.tenbin_dumps([array])),
        "json.gz": gzip.compress(b"[1]"),
        "bin.gz": gzip.compress(b"raw"),
        "wav": b"RIFF",
    }
    [decoded] = decode([sample])
    assert repr(decoded) == repr(autodecode.Decoder([])(sample))
    assert decoded["npy"].flags.writeable


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(json_values, st.booleans())
def test_json_is_what_the_standard_library_reads(value, ensure_ascii):
    data = json.dumps(value, ensure_ascii=ensure_ascii).encode("utf-8", "surrogatepass")
    assert repr(decode_one("json", data)) == repr(json.loads(data))


@pytest.mark.parametrize(
    "data", [b"\xef\xbb\xbf{}", b"1e999", b"-0", b'{"a":1,"a":2}', b'"\\ud83d"', "[1]".encode("utf-16")]
)
def test_odd_json_is_what_the_standard_library_reads(data):
    assert repr(decode_one("json", data)) == repr(json.loads(data))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled_unless_asked(tmp_path):
    trap = Trap(tmp_path / "sprung")
    sample = dict.fromkeys(["pkl", "pickle", "pyd"], pickle.dumps(trap)) | {"pth": writer.torch_dumps(trap)}
    assert decode([sample]) == [sample]
    assert decode_one("pkl.gz", gzip.compress(sample["pkl"])) == sample["pkl"]
    objects = np.array([trap], object)
    for field, data in {"npy": writer.numpy_dumps(objects), "npz": writer.numpy_npz_dumps({"x": objects})}.items():
        with pytest.raises(CorruptDataError, match="Object arrays"):
            decode_one(field, data)
    assert not trap.path.exists()
    assert decode_one("pyd", pickle.dumps({1}), allow_pickle=True) == {1}
    assert decode_one("pth", writer.torch_dumps(torch.ones(2)), allow_pickle=True).tolist() == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"subsampling": 0},
        {"progressive": True},
        {"width": 7, "height": 7},
        {"width": 1, "height": 1},
        {"mode": "L"},
        {"mode": "CMYK"},
        {"format": "PNG"},
        {"format": "PNG", "mode": "P"},
        {"format": "PNG", "mode": "RGBA"},
        {"format": "PNG", "mode": "1"},
        {"format": "WEBP"},
        {"format": "GIF"},
    ],
    ids=str,
)
def test_any_image_named_jpg_gives_pillows_rgb_pixels(options):
    data = picture(**options)
    expected = np.asarray(with_pillow(data))
    image, array, tensor = (decode_one("jpg", data, image=kind) for kind in ("pil", "numpy", "torch"))
    assert image.mode == "RGB" and np.array_equal(image, expected)
    assert array.dtype == np.uint8 and array.flags.writeable and np.array_equal(array, expected)
    assert tensor.dtype == torch.uint8 and tensor.is_contiguous() and np.array_equal(tensor.permute(1, 2, 0), expected)


def test_a_jpeg_with_a_harmless_flaw_decodes():
    data = picture()
    flawed = data.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)
    assert np.array_equal(decode_one("jpg", flawed), with_pillow(data))


@pytest.mark.parametrize(
    ("width", "height", "format", "tolerance"),
    [
        (47, 40, "JPEG", 0.1),
        (90, 61, "JPEG", 1.5),
        (61, 90, "PNG", 0.1),
        (32, 32, "JPEG", 0),
        (9, 5, "PNG", 0.1),
        (803, 601, "JPEG", 2.5),
    ],
)
def test_size_resizes_the_centre_as_pillow_does(width, height, format, tolerance):
    data, side = picture(width, height, format=format), min(width, height)
    left, top = (width - side) // 2, (height - side) // 2
    expected = np.asarray(with_pillow(data).crop((left, top, left + side, top + side)).resize((32, 32), Image.BILINEAR))
    array = decode_one("jpg", data, image="numpy", size=32)
    assert array.shape == (32, 32, 3) and np.abs(array.astype(int) - expected).mean() <= tolerance
    assert np.array_equal(decode_one("jpg", data, size=32), array)
    assert np.array_equal(decode_one("jpg", data, image="torch", size=32).permute(1, 2, 0), array)


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("jpg", picture()[:-300]),
        ("jpg", b""),
        ("jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"),
        ("png", picture(format="PNG")[:200]),
        ("cls", b"cat"),
        ("json", b"1,2"),
        ("txt", b"\xff"),
        ("txt.gz", gzip.compress(b"abc")[:-3]),
        ("npy", writer.numpy_dumps(np.ones(9))[:-8]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_field_is_an_error_that_names_key_field_and_shard(field, data):
    with pytest.raises(CorruptDataError, match=f"field '{field}' of sample 'k7' in shard.tar"):
        decode_one(field, data)


def test_input_past_a_limit_is_refused_before_it_is_unpacked(monkeypatch):
    jpeg, png = picture(), picture(format="PNG")
    frame = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    with pytest.raises(CorruptDataError, match=r"(60000 x 60000|3600000000) pixels.*limit"):
        decode_one("jpg", jpeg[:frame] + struct.pack(">HH", 60_000, 60_000) + jpeg[frame + 4 :])
    with pytest.raises(CorruptDataError, match="limit"):
        decode_one("png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    monkeypatch.setattr(decoders, "MAX_UNPACKED_BYTES", 1000)
    for field, data in {"gz": gzip.compress(bytes(1001)), "npz": writer.numpy_npz_dumps({"x": np.ones(200)})}.items():
        with pytest.raises(CorruptDataError, match="limit of 1,000 bytes"):
            decode_one(field, data)


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(("field", "good"), [("cls", b"1"), ("jpg", picture())], ids=["light", "heavy"])
def test_the_first_bad_record_is_reported_and_skipping_keeps_order_and_positions(
    monkeypatch, thread_count, field, good
):
    monkeypatch.setattr(threads, "thread_count", lambda: thread_count)
    block = Objects(
        [{"__key__": n, "n": n, field: b"?" if n in (13, 20) else good} for n in range(30)], np.arange(30) * 2
    )
    with pytest.raises(CorruptDataError, match="sample 13"):
        list(Decode().apply(block))
    kept = concat(list(Decode(on_error="skip").apply(block)))
    assert [record["n"] for record in kept.records()] == [n for n in range(30) if n not in (13, 20)]
    assert kept.positions.tolist() == [2 * record["n"] for record in kept.records()]
    assert Decode().one_to_one and not Decode(on_error="skip").one_to_one


def test_any_dict_records_decode_and_the_originals_are_untouched():
    records = [{".CLS": io.BytesIO(b"3"), "txt": bytearray(b"a")}, {"id": 5, "json": None, 7: b"x", "cls": b"4"}]
    assert decode(records) == [{".CLS": 3, "txt": "a"}, {"id": 5, "json": None, 7: b"x", "cls": 4}]
    assert records[1]["cls"] == b"4"
    [block] = Decode("numpy").apply(Columns(pa.table({"jpg": [picture(), None]})))
    assert [np.shape(record["jpg"]) for record in block.records()] == [(60, 90, 3), ()]


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="got a list; put it before batch"):
        decode([[{"cls": b"1"}]])
    for options in ({"image": "rgb8"}, {"size": (224, 224)}, {"size": 0}, {"on_error": "ignore"}):
        with pytest.raises(ValueError, match=f"decode: {next(iter(options))} must be"):
            Decode(**options)
