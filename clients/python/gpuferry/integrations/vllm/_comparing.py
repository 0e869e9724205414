"""Find what loading does to a model besides filling its parameters and buffers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_SCALARS = bool, int, float, str
_MISSING = object()


def _attributes(model: nn.Module) -> dict[str, Any]:
    """By path: the modules' plain attributes, which no `state_dict` shows."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in ("_parameters", "_buffers")
    }


def _hidden_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for path, value in _attributes(model).items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found |= {f"{path}[{at!r}]": it for at, it in items if isinstance(it, torch.Tensor)}
        elif isinstance(value, torch.Tensor):
            found[path] = value
    return {path: it for path, it in found.items() if it.numel()}


def _registered_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def _same(one: torch.Tensor, other: torch.Tensor | None) -> bool:
    """By their bytes, since NaN equals nothing and some dtypes cannot be compared."""
    if other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.is_meta or other.is_meta:
        return bool(one.is_meta and other.is_meta)
    first, second = (it.detach().reshape(-1).contiguous().view(torch.uint8) for it in (one, other))
    return bool(torch.equal(first, second.to(first.device)))


class BeforeLoading:
    """A record of a new model's plain attributes, to compare with once it is loaded."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._scalars = {k: v for k, v in _attributes(model).items() if type(v) in _SCALARS}
        self._tensors = {path: it.detach().clone() for path, it in _hidden_tensors(model).items()}

    def changed_scalars(self) -> dict[str, Any]:
        return {
            path: value
            for path, value in _attributes(self._model).items()
            if type(value) in _SCALARS and value != self._scalars.get(path, _MISSING)
        }

    def wrong_in(self, rebuilt: nn.Module) -> Iterator[str]:
        """The tensors of the loaded model that `rebuilt` does not have right."""
        theirs = _registered_tensors(rebuilt) | _hidden_tensors(rebuilt)
        for path, tensor in _registered_tensors(self._model).items():
            # Kernels for CPUs take a layer's weight away, into an object that we cannot see.
            is_taken = path.endswith(".weight") and not tensor.numel()
            if is_taken or not _same(tensor, theirs.get(path)):
                yield path
        for path, tensor in _hidden_tensors(self._model).items():
            other = theirs.get(path)
            # What loading has left alone may be scratch space, whose contents do not matter.
            is_made_anew = other is not None and not other.is_meta
            if not (
                _same(tensor, other) or (is_made_anew and _same(tensor, self._tensors.get(path)))
            ):
                yield path
