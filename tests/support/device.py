"""Where the tests marked `device` run. `python -m benchmarks.gpu` sets it to cuda."""

import os

DEVICE = os.environ.get("PRETRAIN_TEST_DEVICE", "cpu")
