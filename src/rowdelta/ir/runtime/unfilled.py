"""A program that was exported without weights, from its load until it has been given them.

Its tensors stay on the meta device until then, so that it can be sharded first, or be looked at on
a host that could not hold it. Pickles of such programs name this module.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import RowDeltaError
from rowdelta.ir.runtime import memory
from rowdelta.model.storage.id_maps import IdMap
from rowdelta.model.storage.scratch import UNFILLED, scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import join
from rowdelta.tracking.pending.marks import Marks, Scratch

_Slot = tuple[MutableMapping[str, Any], str]  # where a module keeps a tensor


class Unfilled:
    """What a program still lacks.

    Attributes:
        keys: Those of its ``state_dict`` that have no values yet.
        device: Where their memory is to be.
    """

    def __init__(self, keys: set[str], device: torch.device) -> None:
        self.keys = keys
        self.device = device
        self.has_memory = False

    def refuse(self) -> None:
        """Raise, unless the program is being exported again, as it came."""
        if self.has_memory or not torch_nn.is_exporting():
            raise RowDeltaError(
                f"the program was exported without weights, and {min(self.keys)!r} has not been "
                "filled; sync a Replica of it, or call load_state_dict on it"
            )

    def allocate(self, program: nn.Module) -> None:
        """Give memory to the tensors that have none, and leave every row without an owner."""
        tensors = {store[name] for store, name in _meta_slots(program)}
        if tensors:
            with torch.inference_mode(False), torch.no_grad():
                self._move_in(program, _with_memory(tensors, self.device))
        self.has_memory = True

    def _move_in(self, program: nn.Module, real: Mapping[Tensor, Tensor]) -> None:
        def replace_within(module: nn.Module) -> None:
            for store, name in list(_meta_slots(module)):
                store[name] = real[store[name]]

        id_maps = _id_maps_on_meta(view_of(program))
        for module in program.modules():
            marks = scratch_child(module)
            if isinstance(marks, Marks) and marks.writer.value is not None:
                # Unannounced, the new tensors would make every row pending.
                marks.writer.value.convert(functools.partial(replace_within, module))
        replace_within(program)
        for module in program.modules():
            torchrec_modules.refresh_after_fill(module, self.device)
            if isinstance(module, Scratch):
                module.follow(self.device)
        for id_map in id_maps:  # a commit can amend an empty map, but not a garbled one
            torchrec_modules.make_empty(id_map.module, id_map.UNOWNED)


def expect(program: nn.Module, device: torch.device) -> None:
    """Make the program wait for the values of its tensors on the meta device, if it has any."""
    keys = {key for key, tensor in program.state_dict().items() if tensor.is_meta}
    if keys:
        _wait(program, Unfilled(keys, device))


def expect_all(program: nn.Module, device: torch.device) -> None:
    """Make a program that has its memory wait for the values of its whole ``state_dict``."""
    waiting = Unfilled(set(program.state_dict()), device)
    waiting.has_memory = True
    _wait(program, waiting)


def _wait(program: nn.Module, waiting: Unfilled) -> None:
    vars(program)[UNFILLED] = waiting
    program.register_load_state_dict_pre_hook(_before_loading)
    program.register_state_dict_post_hook(_hide_garbage)


def of(program: nn.Module) -> Unfilled | None:
    return vars(program).get(UNFILLED)


def check(program: nn.Module) -> None:
    """Raise if the program has yet to be filled."""
    if UNFILLED in vars(program):
        vars(program)[UNFILLED].refuse()


def within(view: ModelView) -> dict[str, nn.Module]:
    """The programs in a model that have yet to be filled, by path."""
    return {path: module for path, module in view.modules.items() if of(module) is not None}


def tables_within(view: ModelView) -> list[str]:
    """The fqns of the tables that have yet to be filled."""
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


def allocate(program: nn.Module) -> None:
    if waiting := of(program):
        waiting.allocate(program)


def mark_filled(program: nn.Module) -> None:
    vars(program).pop(UNFILLED, None)


def before_conversion(
    program: nn.Module, convert: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Give the program memory where ``convert`` would move it. Returns what to convert it with."""
    waiting = of(program)
    if waiting is None:
        return convert
    device = convert(torch.empty(0, device=waiting.device)).device
    if device.type == "meta":
        return convert
    waiting.device = device
    waiting.allocate(program)
    if _discards_values(convert):  # no log would restore the constants that came from the file
        return lambda tensor: tensor.to(device)
    return convert


def _discards_values(convert: Callable[[Tensor], Tensor]) -> bool:
    """Only ``to_empty`` gets a tensor off the meta device."""
    try:
        return not convert(torch.empty(1, device="meta")).is_meta
    except RuntimeError:
        return False


def _before_loading(program: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    waiting = of(program)
    if waiting is None:
        return
    waiting.allocate(program)
    own = program.state_dict()
    for key in list(waiting.keys):
        given: Any = state.get(prefix + key)
        has_values = isinstance(given, Tensor) and not given.is_meta
        if key not in own or (has_values and given.size() == own[key].size()):
            waiting.keys.remove(key)
    if not waiting.keys:
        mark_filled(program)


def _hide_garbage(program: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Memory that is not filled yet must not pass for weights, in a checkpoint or another model."""
    waiting = of(program)
    if waiting is None or not waiting.has_memory:
        return
    for key in waiting.keys:
        if type(state.get(prefix + key)) in (Tensor, nn.Parameter):
            state[prefix + key] = state[prefix + key].detach().to("meta")


def _meta_slots(program: nn.Module) -> Iterator[_Slot]:
    for module in program.modules():
        if isinstance(module, Scratch):
            continue
        for store in (torch_nn.parameters(module), torch_nn.buffers(module)):
            for name, tensor in store.items():
                if tensor is not None and tensor.is_meta:
                    yield store, name


def _with_memory(tensors: set[Tensor], device: torch.device) -> dict[Tensor, Tensor]:
    """For each tensor, the same on ``device``, uninitialized."""
    try:
        return {tensor: _twin(tensor, device) for tensor in tensors}
    except RuntimeError as error:
        raise RowDeltaError(
            f"the program's weights take {sum(each.nbytes for each in tensors):,} bytes, which "
            f"{device} could not provide; load it with rebuild=True, and shard it first"
        ) from error


def _twin(tensor: Tensor, device: torch.device) -> Tensor:
    empty = memory.empty_strided(tensor.shape, tensor.stride(), tensor.dtype, device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _id_maps_on_meta(view: ModelView) -> list[IdMap]:
    id_maps = [table.id_map for table in view.tables.values() if table.id_map is not None]
    return [id_map for id_map in id_maps if id_map.device.type == "meta"]
