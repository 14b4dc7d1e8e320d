"""Lets SGLang's CUDA wheel start on a CPU. `run` installs it as that Python's `sitecustomize`.

SGLang imports its GPU kernels and torchvision whether or not it will use them. Here they are
placeholders, and a kernel that is called raises. The one kernel that text generation does call,
the hash behind seeded sampling, is written in numpy.
"""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


def placeholder(owner: Any, name: str) -> "Placeholder":
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(f"{owner.__name__}.{name}", (), {})


class Placeholder(type):
    """A class, so that it can also be a base class or part of an annotation."""

    __getattr__ = placeholder

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.__name__.startswith("torchvision"):  # image models build transforms on import
            return cls
        raise NotImplementedError(f"{cls.__name__} is not available on this CPU build")


class AbsentModule(ModuleType):
    __getattr__ = placeholder


class Importer(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in ABSENT and name.partition(".")[0] not in ABSENT:
            return None
        if "." not in name and not asked_by_sglang():  # transformers must find it missing
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return AbsentModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code to run."""


def asked_by_sglang() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "sglang"


def murmur_hash(seeds: Any, positions: Any, columns: Any) -> Any:
    """MurmurHash3 of four 32-bit words, with a row for each request and a column for each token."""
    import numpy
    import torch

    def rotated(value: Any, bits: int) -> Any:
        return value << bits | value >> (32 - bits)

    seed = seeds.numpy().astype(numpy.uint64)[:, None]
    words = (seed, seed >> 32, positions.numpy()[:, None], columns.numpy()[None, :])
    state = numpy.zeros((1, 1), numpy.uint32)
    for word in words:
        mixed = rotated(word.astype(numpy.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state ^ mixed, 13) * 5 + 0xE6546B64
    state ^= 4 * len(words)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return torch.from_numpy(state ^ state >> 16)


def install_kernels() -> None:
    import torch

    kernels: Any = AbsentModule("torch.ops.sgl_kernel")
    kernels.murmur_hash32_cpu = SimpleNamespace(default=murmur_hash)
    torch.ops.sgl_kernel = kernels


sys.meta_path.insert(0, Importer())
# Only the server and its workers, since importing torch takes seconds.
if any("sglang" in word or "multiprocessing.spawn" in word for word in sys.orig_argv[1:]):
    install_kernels()
