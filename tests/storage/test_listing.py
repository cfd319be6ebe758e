import os
import zipfile

import fsspec
import pytest

from shardflow.meter import Meter
from shardflow.storage import Storage, check_paths, redact

NAMES = ["a-1.x", "a-10.x", "a-2.x", "b.y", "sub/c.x", "sub/deep/d.x", "odd [1] é+%41.z"]
HIDDEN = ["_SUCCESS", ".a-1.x", "_tmp/e.x", "sub/.cache/f.x"]


@pytest.fixture(params=["local", "s3", "memory"])
def store(request, tmp_path):
    """A storage, and the URL of a folder whose files hold their own names."""
    folder = tmp_path / "_parent" / "data"
    for name in NAMES + HIDDEN:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        bucket.fs.pipe(f"{bucket.url}/_parent/data-2/other.x", b"a neighbour with the same prefix")
        return Storage(bucket.options), bucket.upload(folder, "_parent/data")
    if request.param == "memory":
        fsspec.filesystem("memory").pipe({f"{folder}/{name}": name.encode() for name in NAMES + HIDDEN})
        return Storage(), f"memory:/{folder}"
    return Storage(), str(folder)


def contents(storage, paths):
    return [bytes(storage.read(file, 0, file.size, Meter())).decode() for file in storage.find(check_paths(paths))]


def test_folders_globs_ranges_and_lists(store):
    storage, root = store
    cases = {
        "": sorted(NAMES),
        "/": sorted(NAMES),
        "/*": sorted(NAMES),
        "/*.x": ["a-1.x", "a-10.x", "a-2.x"],
        "/**/*.x": ["a-1.x", "a-10.x", "a-2.x", "sub/c.x", "sub/deep/d.x"],
        "/a-?.x": ["a-1.x", "a-2.x"],
        "/s*": ["sub/c.x", "sub/deep/d.x"],
        "/a-{2..1}.x": ["a-2.x", "a-1.x"],
        "/{b.y,sub/deep}": ["b.y", "sub/deep/d.x"],
        "/_SUCCESS": ["_SUCCESS"],
        "/odd [1] é+%41.z": ["odd [1] é+%41.z"],
    }
    assert {tail: contents(storage, root + tail) for tail in cases} == cases
    assert contents(storage, [f"{root}/b.y", f"{root}/a-1.x", f"{root}/b.y"]) == ["b.y", "a-1.x", "b.y"]
    assert [file.name for file in storage.find([root])] == sorted(NAMES)


@pytest.mark.parametrize("tail", ["/missing.x", "/missing/", "/*.missing", "/a-{1..3}.x", "/_t*/*"])
def test_a_path_that_matches_nothing_is_an_error(store, tail):
    storage, root = store
    with pytest.raises(FileNotFoundError, match="no files match"):
        storage.find([f"{root}/b.y", root + tail])


def test_an_endless_range_is_refused():
    with pytest.raises(ValueError, match="expands to more than"):
        Storage().find(["/nowhere/{0..9999999}.tar"])


def test_local_names_that_look_like_patterns_or_urls_stay_names(tmp_path, monkeypatch):
    folder = tmp_path / "run[1]{a,b}::x"
    folder.mkdir()
    (folder / "a.x").write_text("a")
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    for paths in folder, "a.x", "*.x", f"file://{folder}/a.x", tmp_path / "link":
        assert contents(Storage(), paths) == ["a"]


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(OSError, match="not a regular file"):
        Storage().find([str(tmp_path)])


def test_chained_urls_reach_into_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.x", "a")
        archive.writestr("in/b.x", "b")
    for pattern in "in/*.x", "**/*.x", "*/*.x", "in":
        assert contents(Storage(), f"zip://{pattern}::{tmp_path}/a.zip") == ["a", "b"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:pass@host/a.tar?X-Amz-Signature=abc", "https://host/a.tar"),
        ("https://token@host/a@b.tar", "https://host/a@b.tar"),
        ("s3://key:secret@bucket/a", "s3://bucket/a"),
        ("az://container/a.tar?sv=1&sig=abc", "az://container/a.tar"),
        ("abfs://container@account.example/a", "abfs://container@account.example/a"),
        ("s3://bucket/part-?.tar", "s3://bucket/part-?.tar"),
    ],
)
def test_urls_are_shown_without_their_secrets(url, shown):
    assert redact(url) == shown


def test_a_long_brace_range_on_s3_is_found_in_a_listing_where_that_is_allowed(bucket):
    names = [f"{bucket.url}/set é/{number:03}.{kind}" for number in range(560) for kind in ("json", "tar")]
    bucket.fs.pipe({name: name.encode() * (number % 5) for number, name in enumerate(names)})
    storage, paths = Storage(bucket.options), [bucket.url + "/set é/{559..001}.tar", names[3]]

    def found_and_requests():
        files = storage.find(paths)
        return files, len(bucket.proxy.requests())

    listed, requests = found_and_requests()
    assert [file.url for file in listed] == [*names[:1:-2], names[3]] and requests < 100
    bucket.proxy.reset()
    bucket.proxy.fail(403, match="list-type", times=None)
    one_by_one, requests = found_and_requests()
    assert one_by_one == listed and requests > 559

    bucket.proxy.reset()
    bucket.fs.rm(names[601])
    with pytest.raises(FileNotFoundError, match=r"300\.tar"):
        storage.find(paths)


def test_stores_are_asked_side_by_side_and_once_for_each_name(bucket):
    bucket.fs.pipe(url := f"{bucket.url}/a", b"abc")
    paths = [url, url, url.replace("s3://", "s3a://")]
    storage = Storage(bucket.options)
    storage.find(paths)  # so that both are connected
    bucket.proxy.reset(delay=0.5)
    assert [file.url for file in storage.find(paths)] == paths
    assert len(bucket.proxy.requests()) == 2 and bucket.proxy.round_trips() == 1
