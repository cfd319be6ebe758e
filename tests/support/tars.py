"""Tars written by Python's `tarfile`, and their samples as the webdataset library reads them."""

import io
import tarfile

from webdataset.tariterators import group_by_keys, tar_file_expander


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name or a TarInfo, and bytes."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def numbered_members(ids, payload_bytes=100):
    """Three files a sample, whose sizes vary."""
    for number in ids:
        yield f"{number:06d}.bin", bytes([number % 251]) * (payload_bytes + number % 7 * 100)
        yield f"{number:06d}.cls", b"%d" % (number % 10)
        yield f"{number:06d}.json", b'{"id": %d}' % number


def webdataset_samples(*paths):
    shards = [{"url": str(path), "stream": io.BytesIO(path.read_bytes())} for path in paths]
    return list(group_by_keys(tar_file_expander(shards)))
