"""Reading a pickle of lists, dicts and NumPy arrays without running anything that it names."""

import math
import mmap
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from qmtl.errors import UserError

_LARGE = 2**20  # bytes


def read_pickle(path: Path) -> Any:
    """Large arrays are views of the file, so it may be larger than memory."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return _resolved(_Unpickler(_Views(mapped), encoding="latin1").load(), {})
    except Exception as error:
        raise UserError(f"{path} is not a pickle of lists, dicts and NumPy arrays: {error or repr(error)}") from error


class _Views:
    def __init__(self, mapped: mmap.mmap) -> None:
        self.mapped, self.readline = mapped, mapped.readline

    def read(self, size: int) -> Any:
        if size < _LARGE:
            return self.mapped.read(size)
        self.mapped.seek(size, 1)
        return memoryview(self.mapped)[self.mapped.tell() - size : self.mapped.tell()]


class _Type:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufUSO":
            raise ValueError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """NumPy pickles an empty array and then its content, so the real one can only take its place afterwards."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, kind, fortran, data = state
        self.value = _array(data, kind, shape, "F" if fortran else "C")


def _array(data: Any, kind: _Type, shape: tuple[int, ...], order: Any) -> Any:
    if kind.dtype.kind == "O":
        for size in reversed(shape[1:]):
            data = [data[start : start + size] for start in range(0, len(data), size)]
        return data
    if not math.prod(shape) * kind.dtype.itemsize:
        return np.zeros(shape if 0 in shape else (), kind.dtype)
    return np.frombuffer(_bytes(data), kind.dtype).reshape(shape, order=order)


def _bytes(data: Any = b"", *_: Any) -> Any:
    return data.encode("latin1") if isinstance(data, str) else data


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Type,
    "numpy.ndarray": _Array,
    "numpy._reconstruct": lambda *_: _Array(),
    "numpy._frombuffer": _array,
    "numpy.scalar": lambda kind, data: _array(data, kind, (), "C").item(),
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    **{f"builtins.{name}": lambda items=(): list(items) for name in ("list", "set", "frozenset")},
    **{name: lambda *_: {} for name in ("builtins.dict", "collections.defaultdict")},
    "collections.OrderedDict": lambda items=(): dict(items),
}


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, since it takes the bytes of an array as it is handed them, without a copy."""

    dispatch: ClassVar = {
        **pickle._Unpickler.dispatch,
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
    }

    def _decode_string(self, value: Any) -> Any:  # Python 2 had one type for text and bytes
        return value if isinstance(value, memoryview) else value.decode("latin1")

    def find_class(self, module: str, name: str) -> Any:
        package = module.split(".")[0].replace("__builtin__", "builtins")
        if (stand_in := _STAND_INS.get(f"{package}.{name}")) is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return lambda *arguments: stand_in(*arguments)  # a pickle can set attributes on what it is given


def _resolved(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, _Array):
        value = value.value
    if isinstance(value, dict | list | tuple) and id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {key: _resolved(item, done) for key, item in value.items()}
        else:
            done[id(value)] = [_resolved(item, done) for item in value]
    return done.get(id(value), value)
