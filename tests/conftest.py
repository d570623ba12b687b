import gc
import os

# Ranks are forked from this process, which must therefore start no thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking whether there is a GPU would spoil later forks.
# torch's store looks up the name of each loopback peer, and a name server that drops the query costs 5 s.
os.environ.setdefault("RES_OPTIONS", "attempts:0")

import hypothesis
import pytest
import torch

# Imported once here, so that no forked rank pays for them.
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    # `device_count` asks the driver's management library, and so leaves this process fit to fork.
    if item.get_closest_marker("cuda") and not (torch.cuda.device_count() and torch.distributed.is_nccl_available()):
        pytest.skip("needs a GPU and NCCL")


def pytest_collection_finish():
    # The collector then passes over all that was imported, so a forked rank need not copy those pages.
    gc.collect()
    gc.freeze()
