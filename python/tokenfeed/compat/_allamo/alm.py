"""Reads ALLaMo's .alm files, which are joblib's pickles, without running code that they name."""

import io
import math
import pickle
import re
import zlib
from typing import Any, BinaryIO, ClassVar

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ShardError
from tokenfeed._storage.compression import decompressed
from tokenfeed._storage.storage import LOCAL


class _RefusedError(Exception):
    """Raised for an object that is not allowed. Its text says what the file tries to build."""


class _Dtype:
    """Stands in for numpy.dtype.

    A crafted state for the real class could make NumPy take an array's bytes for pointers.
    """

    def __init__(self, code: Any, *_: Any) -> None:
        if not (isinstance(code, str) and re.fullmatch(r"[biuf][1248]", code)):
            raise _RefusedError(f"an array of type {code!r}")
        self.code, self.order = code, "="

    def array(self, data: bytes, shape: Any = -1, fortran: bool = False) -> npt.NDArray[Any]:
        values = np.frombuffer(data, self.order + self.code).astype(self.code, copy=False)
        return values.reshape(shape, order="F" if fortran else "C")


class _Array:
    """Stands in for an array, or joblib's description of one, until its state has been read."""

    def __init__(self, *_: Any) -> None:
        pass


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return dtype.array(data).item()


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: str) -> npt.NDArray[Any]:
    return dtype.array(data, shape, order == "F")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("joblib.numpy_pickle", "NumpyArrayWrapper"): _Array,
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("collections", "OrderedDict"): dict,
}


class _Unpickler(pickle._Unpickler):
    """Builds only what _ALLOWED lists.

    It extends the pure Python unpickler, as joblib puts each array's bytes in the middle of the
    pickle, where `_load_build` has to read them itself.
    """

    stack: list[Any]
    memo: dict[int, Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._file = file

    def find_class(self, module: str, name: str) -> Any:
        if (found := _ALLOWED.get((module.replace("numpy._core", "numpy.core"), name))) is None:
            raise _RefusedError(f"{module}.{name}")
        return found

    def get_extension(self, code: int) -> None:
        raise _RefusedError("a registered extension")

    def _load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is _Dtype and state[1] in ("<", ">", "|", "="):
            target.order = state[1]
        elif type(target) is _Array and isinstance(state, dict):
            self.stack[-1] = self._joblib_array(state)
        elif type(target) is _Array:
            _, shape, dtype, fortran, data = state
            self.stack[-1] = dtype.array(data, shape, fortran)
            # The pickle may refer to this array again, so replace the stand-in in the memo too. It
            # is near the end: only the few entries of its state have been added since.
            for key in range(max(len(self.memo) - 32, 0), len(self.memo)):
                if self.memo.get(key) is target:
                    self.memo[key] = self.stack[-1]
        else:
            raise _RefusedError(f"a {type(target).__name__} with attributes")

    dispatch[pickle.BUILD[0]] = _load_build

    def _joblib_array(self, state: dict[str, Any]) -> npt.NDArray[Any]:
        if state.get("numpy_array_alignment_bytes") is not None:
            self._file.read(self._file.read(1)[0])
        dtype: _Dtype = state["dtype"]
        size = math.prod(map(int, state["shape"])) * int(dtype.code[1])
        return dtype.array(self._file.read(size), state["shape"], state["order"] == "F")


def load(path: str) -> Any:
    with LOCAL.open(path) as file, decompressed(path, file) as content:
        data = content.read()
        try:
            is_zlib = data.startswith(b"x")  # A zlib stream, joblib's default compression.
            return _Unpickler(io.BytesIO(zlib.decompress(data) if is_zlib else data)).load()
        except _RefusedError as error:
            raise ShardError(
                f"{path}: the file would build {str(error)[:100]}, which could run code. Only "
                "lists, dicts, numbers, strings and arrays of numbers are read; save it as those."
            ) from None
        except Exception as error:  # A damaged pickle may raise anything.
            raise ShardError(
                f"{path}: the file is cut short or damaged ({type(error).__name__}: "
                f"{str(error)[:100]}). Copy it again, or save it with joblib.dump(samples, path)."
            ) from None
