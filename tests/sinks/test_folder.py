import os
import signal
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardflow.block import Objects
from shardflow.distributed.peers import Peers
from shardflow.sinks import write_parquet
from shardflow.sources.parquet import ParquetFiles
from tests.support.parquet import blocks_of, ids, read, write_shards
from tests.support.ranks import Died, run_ranks


def write(url, values, **options):
    blocks = (Objects([{"id": value}]) for value in values)
    return write_parquet(blocks, url, Peers.alone(), max_file_bytes=1, **options)


@pytest.mark.parametrize("remote", [False, True])
def test_a_folder_with_files_is_refused_unless_overwritten_whole(tmp_path, bucket, remote):
    url, options = f"{bucket.url}/out" if remote else tmp_path, {"storage_options": bucket.options}
    write(url, range(5), **options)
    with pytest.raises(FileExistsError, match=r"not empty.*overwrite=True"):
        write(url, [9], **options)
    with pytest.raises(ZeroDivisionError):
        write(url, (1 // value for value in [1, 1, 1, 0]), overwrite=True, **options)
    assert ids(read(url, **options)) == [0, 1, 2, 3, 4]
    write(url, [7, 8], overwrite=True, **options)
    assert ids(read(url, **options)) == [7, 8]


def test_overwriting_never_removes_the_input_or_unrelated_folders(tmp_path):
    files = ParquetFiles(write_shards(tmp_path / "data", 2, 2))
    (tmp_path / "link").symlink_to(tmp_path / "data")
    with pytest.raises(ValueError, match="would remove the input"):
        write_parquet(blocks_of(files), tmp_path / "link", Peers.alone(), overwrite=True, inputs=[files])
    with pytest.raises(FileExistsError, match="no partition"):
        write(tmp_path, [9], overwrite=True)
    assert ids(read(tmp_path / "data")) == [0, 1, 2, 3]


def test_overwriting_removes_partitions_and_markers_but_no_other_hidden_files(tmp_path):
    write_shards(tmp_path / "year=2020", 1, 2)
    for name in "_SUCCESS", ".gitignore":
        (tmp_path / name).write_text("")
    write(tmp_path, [9], overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [".gitignore", "part-00000.parquet"]


def write_and_die_at(step, folder):
    steps, replace, remove = count(), os.replace, os.remove

    def dying(call):
        return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else call(*args)

    os.replace, os.remove = dying(replace), dying(remove)
    try:
        write(folder, [7, 8], overwrite=True)
    finally:
        os.replace, os.remove = replace, remove


def test_a_writer_killed_at_any_step_leaves_the_old_data_the_new_or_an_error(tmp_path):
    outcomes = []
    for step in count():
        write(tmp_path, [0, 1, 2], overwrite=True)
        assert len(os.listdir(tmp_path)) == 3
        [result] = run_ranks(1, write_and_die_at, step, tmp_path, errors="return")
        try:
            outcomes.append(ids(read(tmp_path / "part-*.parquet", on_error="skip")))
            assert pq.read_table(tmp_path)["id"].to_pylist() == outcomes[-1]
        except OSError as error:
            assert "unfinished write" in str(error)
            with pytest.raises(pa.ArrowInvalid):
                pq.read_table(tmp_path)
            outcomes.append("error")
        if not isinstance(result, Died):
            break
    assert list(dict.fromkeys(map(str, outcomes))) == ["[0, 1, 2]", "error", "[7, 8]"]


def test_a_first_write_that_was_killed_is_no_data_set_and_needs_no_cleaning(tmp_path):
    run_ranks(1, write_and_die_at, 2, tmp_path, errors="return")
    with pytest.raises(FileNotFoundError):
        read(tmp_path)
    write(tmp_path, [1])
    assert os.listdir(tmp_path) == ["part-00000.parquet"]
