import bz2
import gzip
import io
import lzma
import random
import shutil
import subprocess
import tarfile
import tracemalloc
from compression import zstd

import pytest

from shardflow.errors import CorruptDataError
from shardflow.sources.webdataset import iterate_tar
from tests.support.tars import numbered_members, tar_bytes

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def zstd_with_checksum(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def zstd_after_a_skippable_frame(data):
    return b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd_with_checksum(data)


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd_with_checksum, zstd_after_a_skippable_frame]


class Trickle(io.BytesIO):
    """Gives few bytes a read, so that buffers end at every kind of place."""

    def __init__(self, data, most):
        super().__init__(data)
        self.most = most

    def read(self, size):
        return super().read(min(size, self.most))


def read(data, most=1 << 30):
    return list(iterate_tar(Trickle(data, most), "shard.tar"))


def read_with_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return [(member.name, tar.extractfile(member).read()) for member in tar if member.isreg()]


def patched(data, at, changes, signed=False):
    """The tar with fields of the header at offset `at` changed, and a checksum to match."""
    header = bytearray(data[at : at + 512])
    for start, value in {**changes, 148: b" " * 8}.items():
        header[start : start + len(value)] = value
    header[148:156] = b"%06o\0 " % sum(byte - 256 * (signed and byte > 127) for byte in header)
    return data[:at] + header + data[at + 512 :]


def random_tar(rng, depth=0):
    format = rng.choice(FORMATS)
    members = []
    for _ in range(rng.randrange(12)):
        lengths = [rng.choice([1, 5, 30, 49, 50, 100, 160]) for _ in range(rng.randint(1, 3))]
        letters = rng.choice(["ab01._", "ab =\n", "aé語\udcff."])
        info = tarfile.TarInfo("/".join("".join(rng.choices(letters, k=length)) for length in lengths))
        info.type = rng.choice([tarfile.REGTYPE] * 8 + [b"\0", b"7", b"1", b"2", b"5", b"6", b"V"])
        if info.type == b"\0" and len(info.name.encode(errors="surrogateescape")) > 100:
            continue  # tarfile takes these for folders when the short form of the name ends in a slash
        info.mtime = rng.choice([0, 1.5])
        info.pax_headers = rng.choice([{}, {}, {"comment": "12 path=x.y\n"}])
        data = b""
        if info.islnk() or info.issym():
            info.linkname = "target" * rng.choice([1, 30])
        elif info.isreg() or info.type == b"V":
            size = rng.choice([0, 1, 511, 512, 513, 1024, 3000])
            data = rng.choice([rng.randbytes(size), bytes(size), b"0" * size])
            if depth < 2 and rng.random() < 0.2:
                data = random_tar(rng, depth + 1)[: rng.choice([512, 1024, 1536, 4096, None])]
            if rng.random() < 0.2:
                info.pax_headers = {"size": str(len(data))}
        try:
            info.tobuf(format)
        except ValueError:  # too long for ustar
            continue
        members.append((info, data))
    return tar_bytes(members, format)


@pytest.mark.parametrize("seeds", [range(400), pytest.param(range(400, 10_000), marks=pytest.mark.big)])
def test_random_tars_read_as_tarfile_reads_them(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        data = random_tar(rng)
        assert read(data, rng.choice([300, 512, 2000, 1 << 20])) == read_with_tarfile(data), seed


def test_a_damaged_tar_gives_an_error_or_what_tarfile_gives():
    errors = 0
    for seed in range(400):
        rng = random.Random(seed)
        clean = random_tar(rng)
        with tarfile.open(fileobj=io.BytesIO(clean)) as tar:
            headers = [member.offset_data - 512 for member in tar] or [0]
        data = bytearray(clean)
        data[rng.choice(headers) + rng.randrange(512)] = rng.randrange(256)
        try:
            members = read(bytes(data))
        except CorruptDataError as error:
            assert "shard.tar" in str(error) and "offset" in str(error)
            errors += 1
        else:
            assert members == read_with_tarfile(clean), seed
    assert errors > 350


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_anywhere_is_an_error_with_the_offset(format):
    data = tar_bytes([("a.txt", b"x" * 600), ("b" * 60 + "/" + "c" * 60 + ".txt", bytes(1024)), ("d.txt", b"")], format)
    end = len(data.rstrip(b"\0")) // 512 * 512 + 512 + 1024
    for cut in sorted({*range(0, end, 512), *range(1, end, 127), len(data) - 1}):
        with pytest.raises(CorruptDataError, match=rf"shard.tar is truncated: it ends at offset {cut}\b"):
            read(data[:cut])
    assert read(data[:end]) == read_with_tarfile(data)


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_tars_are_known_by_content_and_may_hold_several_streams(compress):
    members = [*numbered_members(range(50)), ("zeros.bin", bytes(9 << 20))]
    data = tar_bytes(members)
    assert read(compress(data)) == members
    assert read(compress(data[:5000]) + compress(data[5000:]) + bytes(100), most=100) == members


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_cut_or_damaged_compressed_tar_is_an_error(compress):
    data = compress(tar_bytes(numbered_members(range(20))))
    for cut in [*range(1, len(data), 37), len(data) - 4, len(data) - 1]:
        with pytest.raises(CorruptDataError, match=r"shard.tar.*offset"):
            read(data[:cut])
    for place in (len(data) // 2, len(data) - 6):
        with pytest.raises(CorruptDataError, match=r"shard.tar.*offset"):
            read(data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :])


def test_a_file_named_like_a_compression_magic_is_no_compression():
    members = [("BZh91AY&SY.txt", b"1")]
    assert read(tar_bytes(members)) == members


def test_files_before_a_fault_are_yielded():
    members = iterate_tar(io.BytesIO(tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])[:1500]))
    assert next(members) == ("a.txt", b"1")
    with pytest.raises(CorruptDataError):
        next(members)


def test_zeros_in_place_of_a_header_do_not_pass_for_the_end():
    data = tar_bytes([("a.txt", b"1"), ("b.txt", b"2"), ("c.txt", b"3")])
    with pytest.raises(CorruptDataError, match="no valid tar header at offset 1024"):
        read(data[:1024] + bytes(512) + data[1536:])
    with pytest.raises(CorruptDataError, match="ends at offset 1024, but data follows at offset 2048"):
        read(data[:1024] + bytes(1024) + data[2048:])
    with pytest.raises(CorruptDataError, match="not `cat`"):
        read(data + data)


@pytest.mark.parametrize("data", [b"<html>Access denied</html>", b"PAR1" * 1000])
def test_another_kind_of_file_is_called_that(data):
    with pytest.raises(CorruptDataError, match=r"shard\.tar.* not a .*tar"):
        read(data)


@pytest.mark.parametrize(
    "changes",
    [
        {124: b"\x80" + (5).to_bytes(11)},
        {124: b"         5 \0"},
        {124: b"000000000005"},
        {124: b"5\0junk"},
        {257: bytes(8)},
        {0: b"a.txt\0junk"},
    ],
    ids=["base-256", "spaces", "twelve digits", "junk after size", "v7", "junk after name"],
)
def test_unusual_headers_are_read(changes):
    members = [("a.txt", b"12345"), ("b.txt", b"6")]
    assert read(patched(tar_bytes(members), 0, changes)) == members


def test_signed_checksums_are_accepted():
    members = [("é.txt", b"1")]
    assert read(patched(tar_bytes(members, tarfile.USTAR_FORMAT), 0, {}, signed=True)) == members


def test_a_pax_size_overrides_the_header():
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "700"}
    data = patched(tar_bytes([(info, b"x" * 700), ("b.txt", b"2")]), 1024, {124: b"0" * 11})
    assert read(data) == read(data, most=512) == [("a.txt", b"x" * 700), ("b.txt", b"2")]


def test_a_global_pax_header_is_passed_over():
    assert read(tarfile.TarInfo.create_pax_global_header({"comment": "x"}) + tar_bytes([("a.b", b"")])) == [
        ("a.b", b"")
    ]


def test_input_past_a_limit_is_refused_at_its_header():
    with pytest.raises(ValueError, match=r"offset 0 takes 4,294,967,808 bytes, and the limit is 1,073,741,824"):
        read(patched(tar_bytes([("a.bin", b"")]), 0, {124: b"%011o" % 2**32}))
    with pytest.raises(ValueError, match="name of 5,004 bytes"):
        read(tar_bytes([("a" * 5000 + ".txt", b"")]))


def test_a_highly_compressed_tar_is_read_in_bounded_memory():
    data = gzip.compress(tar_bytes([("a.txt", b"1")])) + gzip.compress(bytes(16 << 20)) * 16
    tracemalloc.start()
    try:
        assert read(data) == [("a.txt", b"1")]
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def gnu_tar(folder, *options):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    return subprocess.check_output(["tar", "-c", "-C", folder, *options, "."])


@pytest.mark.parametrize("format", ["v7", "ustar", "oldgnu", "gnu", "posix"])
def test_archives_of_gnu_tar_are_read(tmp_path, format):
    folder = tmp_path / ("d" * (10 if format == "v7" else 90))
    folder.mkdir()
    for number in range(5):
        (folder / f"größe-{number}-{'x' * 50}.txt").write_bytes(b"y" * 300 * number)
    (folder / "link.txt").symlink_to("elsewhere")
    data = gnu_tar(tmp_path, f"--format={format}")
    assert read(data) == read_with_tarfile(data) and len(read(data)) == 5


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_sparse_files_are_refused_not_misread(tmp_path, format):
    with open(tmp_path / "holes.bin", "wb") as file:
        file.seek(1 << 20)
        file.write(b"x")
    data = gnu_tar(tmp_path, "--sparse", f"--format={format}")
    if len(data) > 1 << 20:
        pytest.skip("this file system has no holes")
    with pytest.raises(ValueError, match="sparse"):
        read(data)
