import os
import platform
import subprocess
import sys

import pyarrow as pa
import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the setting is for x86-64 alone")


@pytest.mark.parametrize("chosen", [None, "SSE4_2"])
def test_arrow_stops_at_avx2_unless_the_user_chose_a_level(chosen):
    environment = {name: value for name, value in os.environ.items() if name != "ARROW_USER_SIMD_LEVEL"}
    environment |= {"ARROW_USER_SIMD_LEVEL": chosen} if chosen else {}
    program = "import shardflow, pyarrow; print(pyarrow.runtime_info().simd_level)"
    level = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip()
    best = pa.runtime_info().detected_simd_level
    assert level == (chosen.lower() if chosen else best.replace("avx512", "avx2"))
