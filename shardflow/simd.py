"""Keeps Arrow to AVX2, where its Parquet decoder is faster than with AVX-512. Import it before `pyarrow.compute`."""

import os
import platform

if platform.machine() == "x86_64":
    os.environ.setdefault("ARROW_USER_SIMD_LEVEL", "AVX2")
