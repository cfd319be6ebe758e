import itertools
import re

import numpy as np
import pytest
from webdataset.tariterators import base_plus_ext

from shardflow.sources.webdataset import split_name
from shardflow.sources.webdataset.names import split_names


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v1.2/a.Seg.PNG", ("v1.2/a", "seg.png")),
        ("./語.É", ("./語", "é")),
        ("\udcff.txt", ("\udcff", "txt")),
        ("README", None),
        ("", None),
        ("__meta__/a.json", None),
        ("._a.jpg", None),
        ("photos/._a.jpg", None),
        ("photos/.DS_Store", None),
    ],
)
def test_a_name_splits_at_the_first_dot_of_its_base(name, expected):
    assert split_name(name) == expected


def test_every_short_name_splits_as_in_webdataset_but_for_macos_files():
    names = ["".join(letters) for size in range(1, 8) for letters in itertools.product("a./_", repeat=size)]
    kept, keys, fields = split_names(np.array(names, np.bytes_))
    found = {names[i]: (key.decode(), field.decode()) for i, key, field in zip(kept, keys, fields, strict=True)}
    passed_over = re.compile(r"__[^/]*__($|/)|(.*/)?\._[^/]*$")
    expected = {name: base_plus_ext(name) for name in names if not passed_over.match(name)}
    assert found == {name: parts for name, parts in expected.items() if parts[0] is not None}
