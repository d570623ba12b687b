"""Real `cuda:0` tensors on the CPU build of torch, with a record of every copy, pinning and synchronisation."""

import ctypes
import os
import shutil
import subprocess
import types
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from fmesh._binding import backend
from fmesh._torch import cuda

from repository import ROOT

SOURCE = Path(__file__).with_name("cuda_stand_in.cpp")


class Copy(NamedTuple):
    to_host: bool
    non_blocking: bool
    is_pinned: bool
    size: int


def build():
    """The library's path. It skips the test where it cannot be had."""
    if torch.version.cuda or not shutil.which("g++"):
        pytest.skip("the stand-in needs g++ and a build of torch without CUDA")
    home = Path(torch.__file__).parent
    library = ROOT / "build" / f"stand-in-{zlib.crc32(SOURCE.read_bytes() + f'{home}{torch.__version__}'.encode())}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        flags = [f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{home}/lib"]
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", draft, *flags], check=True, timeout=300)
        draft.rename(library)
    return library


class StandIn:
    """Loads the library for good, so make one only in a forked rank."""

    def __init__(self, library, gpu="the one GPU"):
        self.events, self.pinned = [], {}
        self._library = ctypes.CDLL(library)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_bool] * 3, ctypes.c_long, ctypes.c_long)
        self._callback = signature(self._on_copy)
        ctypes.c_void_p.in_dll(self._library, "on_copy").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        torch.cuda._lazy_init = torch.cuda.set_device = lambda *args: None
        torch.cuda.is_available = lambda: True
        torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=gpu)
        torch.cuda.current_stream = lambda device: types.SimpleNamespace(synchronize=lambda: self.events.append("wait"))
        torch.cuda.cudart = lambda: types.SimpleNamespace(
            cudaHostRegister=self._pin, cudaHostUnregister=self.pinned.pop
        )
        cuda.pinned_bytes = self._pinned_bytes
        backend.select_device = lambda device_type: torch.device("cuda", 0)

    @property
    def allocated(self):
        return ctypes.c_long.in_dll(self._library, "allocated_bytes").value

    def take_events(self):
        events, self.events = self.events, []
        return events

    def _pin(self, address, size, flags):
        assert address % 4096 == 0 == size % 4096
        self.pinned[address] = size
        return 0

    def _pinned_bytes(self, size):
        memory = torch.empty(size, dtype=torch.uint8)
        self.pinned[memory.data_ptr()] = size
        return memory

    def _on_copy(self, to_host, non_blocking, is_dense, address, size):
        is_pinned = any(start <= address and address + size <= start + room for start, room in self.pinned.items())
        self.events.append(Copy(to_host, non_blocking, is_dense and is_pinned, size))
