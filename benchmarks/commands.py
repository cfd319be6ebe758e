"""Each command, beside a short script that does the same work with pyarrow or tarfile.

    python -m benchmarks.commands

Both are whole processes, and times are the best of five. The scripts do not import torch, which every command does,
so the last column leaves out the time of `shardflow --version`.
"""

import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.data import shards_of
from benchmarks.paths import DATA, best_times

_PARQUET = "import sys, pyarrow.parquet as pq; source, output = sys.argv[1:]\n"
_TARS = """import io, pathlib, sys, tarfile; source, output = sys.argv[1:]
tars = map(tarfile.open, sorted(pathlib.Path(source).iterdir()))
"""
_SORT_TARS = """samples = {}
for tar in tars:
    for member in tar:
        samples.setdefault(member.name.partition(".")[0], []).append((member, tar.extractfile(member).read()))
with tarfile.open(output, "w") as tar:
    for key in sorted(samples, reverse=True):
        for member, data in samples[key]:
            tar.addfile(member, io.BytesIO(data))
"""
_READ_PARQUET = _PARQUET + "for _ in pq.ParquetDataset(source).fragments: _.to_table()"
_LIST_TARS = _TARS + "for tar in tars: tar.getmembers()"
_SORT = ["sort", "{source}", "{output}", "--overwrite", "--key"]
# The data, the command's arguments and the script.
_CASES = {
    "sort, 10 M Parquet records": (
        "records",
        [*_SORT, "key"],
        _PARQUET + "pq.write_table(pq.read_table(source).sort_by('key'), output)",
    ),
    "sort, 100 k tar samples": ("small", [*_SORT, "__key__:desc"], _TARS + _SORT_TARS),
    "inspect, Parquet": ("records", ["inspect", "{source}"], _READ_PARQUET),
    "inspect, tars": ("small", ["inspect", "{source}"], _LIST_TARS),
    "index, tars": ("small", ["index", "{source}", "--output", "{output}"], _LIST_TARS),
    "profile, Parquet": ("clicks", ["profile", "chain:pipe"], _READ_PARQUET),
}
_CHAIN = "import shardflow as sf\npipe = sf.read_parquet({source!r}).batch(4096).collate(format='arrow')\n"


def best_time(arguments: list[str], folder: str) -> float:
    run = partial(subprocess.run, [sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return best_times([lambda: [run()]])[0]


def main() -> None:
    start_up = best_time(["-m", "shardflow", "--version"], ".")
    print(f"A command starts in {start_up:.2f} s.\n\n| Work | Script | Command | Less its start |\n{'|---' * 4}|")
    for name, (data, arguments, script) in _CASES.items():
        source = str(shards_of(data, DATA, 0, 1)[0].parent)
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/chain.py", "w") as chain:
                chain.write(_CHAIN.format(source=source))
            least = best_time(["-c", script, source, "theirs"], folder)
            ours = best_time(
                ["-m", "shardflow", *(each.format(source=source, output="ours") for each in arguments)], folder
            )
        ratios = " | ".join(f"{seconds / least:.2f}\N{MULTIPLICATION SIGN}" for seconds in (ours, ours - start_up))
        print(f"| {name} | {least:.2f} s | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
