"""Runs the cases, or the named ones, on this rank: alone, or under torchrun."""

import importlib.util
import io
import os
import sys
import unittest

import torch
import torch.distributed as dist

from .rig import DEVICE, RANK, RANKS

names = ["modules", "loops", "state", "raw_ids", "serving", "faults"]
if importlib.util.find_spec("torchrec"):
    names.append("with_torchrec")
if DEVICE.type == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
if RANKS > 1:
    dist.init_process_group(os.environ.get("TEST_BACKEND", "gloo"))
report = io.StringIO()
# After a failure the ranks are no longer in step.
runner = unittest.TextTestRunner(report if RANK else sys.stderr, verbosity=2, failfast=RANKS > 1)
chosen = [f"{__package__}.{name}" for name in sys.argv[1:] or names]
result = runner.run(unittest.defaultTestLoader.loadTestsFromNames(chosen))
if not result.wasSuccessful():
    sys.exit(report.getvalue() if RANK else 1)
if RANKS > 1:
    dist.destroy_process_group()
