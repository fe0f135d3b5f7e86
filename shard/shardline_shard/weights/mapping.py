"""Tensors as views of their files, which are read only where they are touched."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.stacks import View

# A page stays resident for as long as its mapping lives, so a file is mapped afresh before more
# than this many elements have been read through it. Doing so for each small tensor would be slow.
_ELEMENTS_PER_MAPPING = 2 << 20


class MappedFiles:
    def __init__(self, files: list[WeightFile]) -> None:
        self.sources: dict[str, WeightFile] = {}
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._views: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            self._file = _File(file)
            for name, tensor in self._file.tensors():
                self.sources[name] = file
                self.shapes[name], self.dtypes[name] = list(tensor.shape), tensor.dtype

    def unstack(self, stack: str, names: list[str], view: View) -> None:
        """Gives a name to each entry of a view of a tensor."""
        whole, dtype = self._views.get(stack), self.dtypes[stack]
        _, *shape = view(torch.empty(self.shapes[stack], device="meta")).shape

        def entry(index: int) -> Tensor:
            return view(whole() if whole else self._file.tensor(stack))[index]

        for index, name in enumerate(names):
            self.sources[name], self._views[name] = self.sources[stack], partial(entry, index)
            self.shapes[name], self.dtypes[name] = shape, dtype

    def add(self, name: str, tensor: Tensor) -> None:
        """One that was made from those in the files."""
        self.sources[name], self._views[name] = self._file.source, lambda: tensor
        self.shapes[name], self.dtypes[name] = list(tensor.shape), tensor.dtype

    def view(self, name: str, slices: list[slice]) -> Tensor:
        shape = self.shapes[name]
        touched = len(range(shape[0])[slices[0]]) * math.prod(shape[1:]) if shape else 1
        full = self._file.mapped and self._file.touched + touched > _ELEMENTS_PER_MAPPING
        if self._file.source != self.sources[name] or (full and self._file.touched):
            del self._file  # first, so that two are never held
            self._file = _File(self.sources[name])
        self._file.touched += touched
        tensor = self._views[name]() if name in self._views else self._file.tensor(name)
        return tensor[tuple(slices)]


class _File:
    tensor: Callable[[str], Tensor]
    names: Callable[[], Iterable[str]]

    def __init__(self, source: WeightFile) -> None:
        self.source, self.touched, self.mapped = source, 0, True
        path = source.name
        try:
            self._open_pickle() if path.suffix == ".bin" else self._open_safetensors()
        except UnpicklingError:
            raise StartError(
                f"the weight file {path} is damaged, or holds more than tensors; loading anything "
                "else could run its code"
            ) from None
        except OSError as error:
            raise StartError(f"the weight file {path} is unreadable or damaged: {error}") from None
        except (StartError, MemoryError):
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise StartError(
                f"the weight file {path} is truncated or damaged ({error!s:.200}); fetch it again"
            ) from None

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.tensor(name)) for name in self.names())

    def _open_safetensors(self) -> None:
        file = safe_open(self.source.path, framework="pt")
        self.tensor, self.names = file.get_tensor, file.keys

    def _open_pickle(self) -> None:
        # Before torch 1.6 files could not be mapped.
        self.mapped = zipfile.is_zipfile(self.source.path)
        tensors = torch.load(self.source.path, "cpu", weights_only=True, mmap=self.mapped)
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise StartError(f"the weight file {self.source.name} is not a dictionary of tensors")
        self.tensor = lambda name: tensors[name].detach()
        self.names = tensors.keys
