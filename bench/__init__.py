"""Microbenchmarks: python -m bench --help."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler reports each start and stop
