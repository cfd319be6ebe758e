import json
import sys

import pytest

CHAINS = """
import time
import shardflow as sf

def slow(number):
    time.sleep(0.005)
    return number

pipe = sf.IterableWrapper(range(60)).map(abs).map(slow).filter(lambda n: n % 2 == 0).batch(10)
loader = sf.DataLoader2(pipe)
broken = sf.IterableWrapper([1, 0]).map(lambda n: 1 / n)

def endless():
    return sf.IterableWrapper(range(5)).cycle()
"""


@pytest.fixture(autouse=True)
def _chains(tmp_path, monkeypatch):
    (tmp_path / "profiled.py").write_text(CHAINS)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    sys.modules.pop("profiled", None)


@pytest.mark.parametrize("target", ["profiled:pipe", "profiled.py:loader"])
def test_it_names_the_slow_stage(target, tmp_path, result_of):
    result = result_of("profile", target, "--trace", "trace.json")
    assert (result["steps"], result["delivered"], result["filtered"]) == (3, 30, 30)
    assert result["bottleneck"] == "map(slow)"
    assert "map(slow)" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


def test_an_endless_chain_stops_at_its_limit(result_of, shardflow):
    assert result_of("profile", "profiled:endless", "--steps", 12)["steps"] == 12
    assert shardflow("profile", "profiled:endless", "--seconds", 0).out.startswith("1 record in 1 step")


def test_what_the_users_code_prints_stays_out_of_the_result(tmp_path, shardflow):
    (tmp_path / "profiled.py").write_text(CHAINS + "print('hello')")
    ran = shardflow("profile", "profiled.py:endless", "--steps", 1, "--json")
    assert json.loads(ran.out)["steps"] == 1 and ran.err == "hello\n"


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("profiled", "give module:name"),
        ("absent:pipe", "No module named 'absent'"),
        ("profiled:pip", "Its pipes are: pipe, loader, broken"),
        ("profiled:time", "of type module, not a pipe"),
        ("profiled:broken", "ZeroDivisionError: division by zero [in map"),
    ],
)
def test_a_bad_target_is_one_line(target, expected, error_of):
    assert expected in error_of("profile", target)
