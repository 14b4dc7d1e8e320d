"""Reads safetensors files, and writes the tensors of a GGUF file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from gateway.local.description import Unconvertible

_FLOATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


@dataclass(frozen=True, slots=True)
class Tensor:
    """Its values are loaded only to be written, so that memory does not grow with the model."""

    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]
    precise: bool = False

    @property
    def stored_as(self) -> np.dtype[Any]:
        # llama.cpp wants vectors, which are the norms and the biases, in F32.
        return np.dtype(np.float32 if self.precise or len(self.shape) == 1 else np.float16)


def stored_tensors(folder: Path) -> Iterator[tuple[str, LocalTensor]]:
    for file in sorted(folder.glob("model*.safetensors")):
        yield from SafetensorsLocal(file).tensors.items()


def unknown_tensor(name: str, stored: LocalTensor) -> Unconvertible:
    return Unconvertible(f"it has the {stored.dtype} tensor {name!r}")


def as_it_is(name: str, stored: LocalTensor) -> Tensor:
    if stored.dtype not in _FLOATS:
        raise unknown_tensor(name, stored)

    def load() -> NDArray[Any]:
        values: NDArray[Any] = stored.mmap_bytes().view(_FLOATS[stored.dtype]).reshape(stored.shape)
        if stored.dtype == "BF16":  # the upper half of an F32; numpy has no such type
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values

    return Tensor(tuple(stored.shape), load)


def write_file(writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor]) -> None:
    """Once the writer has been given all else."""
    for name, tensor in tensors.items():
        size = int(np.prod(tensor.shape)) * tensor.stored_as.itemsize
        writer.add_tensor_info(name, tensor.shape, tensor.stored_as, size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(np.ascontiguousarray(tensor.load(), dtype=tensor.stored_as))
