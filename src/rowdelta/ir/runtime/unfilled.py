"""Keeps a program without weights from serving until it has been filled.

``check`` is the guard. It learns in one of two ways that a program is not filled:

- ``MissingWeights`` lists the keys that neither ``load_state_dict`` nor a snapshot has supplied. A
  graph's tensors stay on the meta device until then, so that it can be sharded first, or inspected
  on a host that could not hold it.
- ``aot_load`` fills a package's tensors with a poison byte, and requests scan for what is left of
  it. Unlike a list of keys, the scan notices direct writes. It also goes on refusing if a table was
  skipped, or if a load replaced the tensors that the code is bound to instead of writing to them.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import RowDeltaError
from rowdelta.ir.runtime import memory
from rowdelta.model.storage.scratch import UNFILLED, scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import join
from rowdelta.tracking.pending.marks import CaptureBuffers, Marks

_SCAN = "_rowdelta_poison_scan"  # the attribute that holds what may still be poisoned
_SCANNED_BYTES_PER_ROW = 8
_SCANNED_BYTES_PER_TENSOR = 256
_SHARD_IT = "load it with rebuild=True, and shard it first"


def check(program: nn.Module) -> None:
    """Raise if the program has yet to be filled. Every request starts with this."""
    attributes = vars(program)
    if UNFILLED in attributes:
        attributes[UNFILLED].check()
    if _SCAN in attributes:
        _scan(attributes[_SCAN])


class MissingWeights:
    """The weights that a program still lacks.

    Attributes:
        keys: The keys of its ``state_dict`` that have no values yet.
        device: Where to allocate them.
    """

    def __init__(self, keys: set[str], device: torch.device, has_memory: bool = False) -> None:
        self.keys = keys
        self.device = device
        self.has_memory = has_memory

    def check(self) -> None:
        """Raise, unless the program is being exported again, still without memory."""
        if self.has_memory or not torch_nn.is_exporting():
            raise RowDeltaError(
                f"the program was exported without weights, and {min(self.keys)!r} has not been "
                "filled; sync a Replica of it, or call load_state_dict on it"
            )

    def allocate(self, program: nn.Module, remedy: str = _SHARD_IT) -> None:
        """Give memory to the tensors that have none, and empty their id maps.

        Args:
            remedy: What the error advises if there is too little memory.
        """
        tensors = {store[name] for store, name in _meta_entries(program)}
        if tensors:
            with torch.inference_mode(False), torch.no_grad():
                self._replace_meta_tensors(program, _with_memory(tensors, self.device, remedy))
        self.has_memory = True

    def _replace_meta_tensors(self, program: nn.Module, real: Mapping[Tensor, Tensor]) -> None:
        def replace_within(module: nn.Module) -> None:
            for store, name in list(_meta_entries(module)):
                store[name] = real[store[name]]

        tables = view_of(program).tables.values()
        id_maps = [t.id_map for t in tables if t.id_map and t.id_map.device.type == "meta"]
        for module in reversed(list(program.modules())):  # a table's module may hold another's
            marks = scratch_child(module)
            if isinstance(marks, Marks) and marks.writer.value is not None:
                # Tell the tracker, or the new tensors would make every row pending.
                marks.writer.value.convert(functools.partial(replace_within, module))
        replace_within(program)
        for module in program.modules():
            torchrec_modules.refresh_after_fill(module, self.device)
            if isinstance(module, CaptureBuffers):
                module.follow(self.device)
        for id_map in id_maps:  # a commit can update an empty map, but not an uninitialized one
            torchrec_modules.make_empty(id_map.module, id_map.UNOWNED)


def expect(program: nn.Module, device: torch.device) -> None:
    """Make the program wait for the values of its tensors on the meta device, if it has any."""
    keys = {key for key, tensor in program.state_dict().items() if tensor.is_meta}
    if keys:
        _install(program, MissingWeights(keys, device))


def expect_all(program: nn.Module, device: torch.device) -> None:
    """Make a program that has its memory wait for the values of its whole ``state_dict``."""
    _install(program, MissingWeights(set(program.state_dict()), device, has_memory=True))


def _install(program: nn.Module, missing: MissingWeights) -> None:
    vars(program)[UNFILLED] = missing
    program.register_load_state_dict_pre_hook(_before_loading)
    program.register_state_dict_post_hook(_hide_garbage)


def of(program: nn.Module) -> MissingWeights | None:
    return vars(program).get(UNFILLED)


def within(view: ModelView) -> dict[str, nn.Module]:
    """Return the programs in a model that have ``MissingWeights``, by path."""
    return {path: module for path, module in view.modules.items() if of(module) is not None}


def tables_within(view: ModelView) -> list[str]:
    """Return the fqns of the tables that the model's programs still lack."""
    keys = {
        join(path, key)
        for path, program in within(view).items()
        for key in vars(program)[UNFILLED].keys
    }
    return [
        join(path, table.key)
        for path, collection in view.collections.items()
        for table in collection.spec.tables
        if keys & {join(path, table.tensor_name), join(path, table.key, "weight")}
    ]


def allocate(program: nn.Module, remedy: str = _SHARD_IT) -> None:
    if missing := of(program):
        missing.allocate(program, remedy)


def mark_filled(program: nn.Module) -> None:
    vars(program).pop(UNFILLED, None)


def before_conversion(
    program: nn.Module, convert: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Allocate the program where ``convert`` would move it, and return the conversion to apply."""
    missing = of(program)
    if missing is None:
        return convert
    device = convert(torch.empty(0, device=missing.device)).device
    if device.type == "meta":
        return convert
    missing.device = device
    missing.allocate(program)
    if _discards_values(convert):  # no log would restore the constants that came from the file
        return lambda tensor: tensor.to(device)
    return convert


def _discards_values(convert: Callable[[Tensor], Tensor]) -> bool:
    """Return whether ``convert`` is ``to_empty``, which alone gets a tensor off the meta device."""
    try:
        return not convert(torch.empty(1, device="meta")).is_meta
    except RuntimeError:
        return False


def _before_loading(program: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """Allocate the program, and cross off the keys that ``load_state_dict`` is about to fill."""
    missing = of(program)
    if missing is None:
        return
    missing.allocate(program)
    own = program.state_dict()
    for key in list(missing.keys):
        given: Any = state.get(prefix + key)
        has_values = isinstance(given, Tensor) and not given.is_meta
        if key not in own or (has_values and given.size() == own[key].size()):
            missing.keys.remove(key)
    if not missing.keys:
        mark_filled(program)


def _hide_garbage(program: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Report unfilled tensors as meta tensors, so that no checkpoint takes them for weights."""
    missing = of(program)
    if missing is None or not missing.has_memory:
        return
    for key in missing.keys:
        if type(state.get(prefix + key)) in (Tensor, nn.Parameter):
            state[prefix + key] = state[prefix + key].detach().to("meta")


def _meta_entries(program: nn.Module) -> Iterator[tuple[MutableMapping[str, Any], str]]:
    """Yield the dict and the key under which a module keeps each tensor on the meta device."""
    for module in program.modules():
        if isinstance(module, CaptureBuffers):
            continue
        for store in (torch_nn.parameters(module), torch_nn.buffers(module)):
            for name, tensor in store.items():
                if tensor is not None and tensor.is_meta:
                    yield store, name


def _with_memory(tensors: set[Tensor], device: torch.device, remedy: str) -> dict[Tensor, Tensor]:
    """Map each tensor to an uninitialized one like it on ``device``."""

    def allocated(tensor: Tensor) -> Tensor:
        empty = memory.empty_strided(tensor.shape, tensor.stride(), tensor.dtype, device)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty

    try:
        return {tensor: allocated(tensor) for tensor in tensors}
    except RuntimeError as error:
        raise RowDeltaError(
            f"the program's weights take {sum(each.nbytes for each in tensors):,} bytes, which "
            f"{device} could not provide; {remedy}"
        ) from error


def poison(tensor: Tensor) -> None:
    """Fill a tensor with a byte that shows that nothing has been written to it."""
    _as_one_row(tensor).view(torch.uint8).fill_(_poison_byte(tensor.dtype))


def expect_overwrite(program: nn.Module, state: nn.Module, poisoned: Collection[str]) -> None:
    """Make the program refuse requests until these tensors of its state hold no poison."""
    view, suspects = view_of(state), {}
    for name, get in view.dense.items():
        if name in poisoned:
            suspects[name] = _as_one_row(get()), _SCANNED_BYTES_PER_TENSOR
    for path, collection in view.collections.items():
        for table in collection.spec.tables:
            if join(path, table.tensor_name) in poisoned:
                fqn = join(path, table.key)
                suspects[fqn] = view.tables[fqn].shards[0].weight(), _SCANNED_BYTES_PER_ROW
    vars(program)[_SCAN] = {
        name: (rows.view(torch.uint8)[:, :num_bytes], _poison_byte(rows.dtype))
        for name, (rows, num_bytes) in suspects.items()
        if rows.numel()
    }


def _scan(suspects: dict[str, tuple[Tensor, int]]) -> None:
    """Raise while any row starts with poison. A tensor that passes is not scanned again."""
    for name, (rows, byte) in list(suspects.items()):
        if (rows == byte).all(dim=1).any():
            raise RowDeltaError(
                f"the package was compiled without weights, and {name!r} has not been filled; "
                "call load_state_dict on the program, or sync a Replica of it"
            )
        suspects.pop(name, None)


def _poison_byte(dtype: torch.dtype) -> int:
    """Pick 0xFF for floats, where it makes NaN, but not for integers, where -1 is common."""
    return 0xFF if dtype.is_floating_point else 0xA5


def _as_one_row(tensor: Tensor) -> Tensor:
    """View the elements in the order of their addresses. A package's tensors have no gaps."""
    return tensor.as_strided((1, tensor.numel()), (tensor.numel(), 1))
