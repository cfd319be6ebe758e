import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardflow.cli import main
from shardflow.cli.sort import parse_size
from tests.support.scripts import run_program
from tests.support.tars import tar_bytes, webdataset_samples

ALONE = "--ranks", 1


def written(folder):
    return pa.concat_tables(map(pq.read_table, sorted(folder.iterdir())))


def samples(folder):
    return [sample | {"__url__": None} for sample in webdataset_samples(*sorted(folder.glob("*.tar")))]


def forked(*arguments, ranks=None):
    return run_program(lambda: main(list(map(str, arguments))), ranks=ranks)


def test_local_ranks_give_a_stable_sort_by_several_keys_past_the_memory_limit(tmp_path, parquet, table):
    limits = "--memory-limit", "4KiB", "--max-file-bytes", "4kB"
    (ran,) = forked("sort", parquet, "out", "-k", "group:desc", "-k", "score", "--ranks", 3, *limits, "--json")
    assert (ran.status, ran.err) == (0, "")
    assert written(tmp_path / "out") == table.sort_by([("group", "descending"), ("score", "ascending")])
    result = json.loads(ran.out)
    assert (result["records"], result["ranks"]) == (600, 3)
    assert result["files"] == len(list(tmp_path.glob("out/*"))) > 3


def test_under_torchrun_it_joins_the_ranks_and_one_of_them_reports(tmp_path, parquet, table):
    first, second = forked("sort", parquet, "out", "-k", "score", "-k", "id:asc", "--descending", ranks=2)
    assert first.out.startswith("Sorted 600 records into 2 files in out, on 2 ranks") and second == (0, "", "")
    assert written(tmp_path / "out") == table.sort_by([("score", "descending"), ("id", "ascending")])


@pytest.mark.parametrize(
    ("keys", "order"),
    [
        (["cls"], lambda sample: int(sample["cls"])),
        (["cls", "json.id:desc"], lambda sample: (int(sample["cls"]), -int(sample["__key__"]))),
        (["__key__:desc"], lambda sample: -int(sample["__key__"])),
    ],
)
def test_tars_are_sorted_by_decoded_fields_and_keep_their_bytes(keys, order, tmp_path, tars):
    (ran,) = forked("sort", tars, "out", "--ranks", 2, *(f"--key={key}" for key in keys))
    assert (ran.status, ran.err) == (0, "")
    assert samples(tmp_path / "out") == sorted(samples(tars), key=order)


def test_samples_that_lack_the_key_come_last(tmp_path, result_of):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.txt", b""), ("b.cls", b"10"), ("c.cls", b"9")]))
    result_of("sort", "a.tar", "out", "-k", "cls", *ALONE)
    assert [sample["__key__"] for sample in samples(tmp_path / "out")] == ["c", "b", "a"]


def test_it_sorts_from_and_to_a_store_with_options_from_a_file(tmp_path, bucket, parquet, table):
    (tmp_path / "s3.json").write_text(json.dumps(bucket.options))
    source, destination = bucket.upload(parquet), f"{bucket.url}/out"
    (ran,) = forked("sort", source, destination, "-k", "score", "--ranks", 2, "--storage-options", "s3.json")
    assert (ran.status, ran.err) == (0, "")
    bucket.fs.get(destination, str(tmp_path / "out"), recursive=True)
    assert written(tmp_path / "out") == table.sort_by("score")


def test_an_error_on_the_ranks_is_one_line_and_leaves_no_output(tmp_path, parquet):
    (ran,) = forked("sort", parquet, "out", "--key", "[/scroe]", "--ranks", 2)
    (line,) = ran.err.splitlines()
    assert ran.status == 1 and "no column '[/scroe]'" in line and "'score'" in line
    assert not list(tmp_path.glob("out/*"))


def test_a_full_folder_is_replaced_only_when_asked(tmp_path, parquet, table, result_of, error_of):
    result_of("sort", parquet, "out", "-k", "id", *ALONE)
    assert "--overwrite" in error_of("sort", parquet, "out", "-k", "score", *ALONE)
    result_of("sort", parquet, "out", "-k", "score", "--overwrite", *ALONE)
    assert written(tmp_path / "out") == table.sort_by("score")


def test_bad_keys_and_sizes_are_refused(tars, error_of):
    assert "has 'json.di'. Their fields are" in error_of("sort", tars, "out", "-k", "json.di", *ALONE)
    assert "'4 gigs' is not a size" in error_of("sort", tars, "out", "-k", "cls", "--memory-limit", "4 gigs")


def test_sizes_have_decimal_and_binary_units():
    assert list(map(parse_size, ["123", "2k", "1.5GB", "256MiB", "1 tib"])) == [123, 2000, 15e8, 2**28, 2**40]


def test_overwrite_never_removes_the_input(parquet, table, error_of):
    assert "would remove the input" in error_of("sort", parquet, parquet, "-k", "score", "--overwrite", *ALONE)
    assert written(parquet) == table
