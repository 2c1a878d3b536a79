"""`torch.save` files from before PyTorch 1.6, which its safe reader no longer opens.

One holds five pickles: a magic number, a version, the system, the content, and the keys of its
storages. Each storage then follows, as its length and its bytes.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import IO, Any

import torch
from torch import Tensor

_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *rest: object) -> Tensor:
    return storage.as_strided(shape, strides, offset)


def _parameter(data: Tensor, *rest: object) -> Tensor:
    return data


_KNOWN = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    **{f"torch.{name}": dtype for name, dtype in _DTYPES.items()},
    **{f"torch.cuda.{name}": dtype for name, dtype in _DTYPES.items()},
}


class _Reader(pickle.Unpickler):
    """It imports nothing: a name is one of those above, or has a stand-in."""

    def __init__(self, file: IO[bytes], stand_ins: Mapping[str, type]) -> None:
        super().__init__(file, errors="replace")
        self._names = {**stand_ins, **_KNOWN}
        self._bytes_left = os.fstat(file.fileno()).st_size
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        return self._names[f"{module}.{name}"]

    def persistent_load(self, identifier: Any) -> Tensor:
        if identifier[0] != "storage" or identifier[5] is not None:
            raise pickle.UnpicklingError("it holds a module, or a view of a storage")
        _, dtype, key, _, length, _ = identifier
        if key not in self.storages:
            self._bytes_left -= length * dtype.itemsize
            if self._bytes_left < 0:
                raise EOFError("its tensors are larger than the file")
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]


def read_legacy(file: IO[bytes], stand_ins: Mapping[str, type]) -> Any:
    for _ in range(3):
        _Reader(file, {}).load()
    reader = _Reader(file, stand_ins)
    content, keys = reader.load(), _Reader(file, {}).load()
    if sorted(keys) != sorted(reader.storages):
        raise EOFError("some tensors have no data")
    for key in keys:
        storage = reader.storages[key]
        length, data = int.from_bytes(file.read(8), "little"), file.read(storage.nbytes)
        if length != len(storage) or len(data) != storage.nbytes:
            raise EOFError("a tensor is cut short")
        storage.view(torch.uint8).numpy().data[:] = data
    return content
