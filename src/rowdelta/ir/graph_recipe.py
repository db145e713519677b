"""Builds a Program from an exported graph, for ``load`` and for a replica."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_nn
from rowdelta.ir.analysis import input_usage
from rowdelta.ir.passes import in_place, rebuilt_calls
from rowdelta.ir.pt2 import constants, manifest
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.graph import GraphRunner, traced_device
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state, container
from rowdelta.ir.serializers.rebuild import as_program, rebuild_modules


class GraphRecipe:
    """Builds programs of one graph, each on its own tensors, for ``device`` or as exported."""

    def __init__(
        self, exported: ExportedProgram, described: Manifest, device: torch.device | None
    ) -> None:
        constants.check_supplied(exported)
        self.manifest = input_usage.with_inputs(described, exported)
        self.exported = exported
        self._moves_state = device is not None
        self._traced_on = traced_device(exported)
        default = torch.device("cpu") if self._traced_on.type == "meta" else self._traced_on
        self._device = device or default

    @functools.cached_property
    def runner(self) -> GraphRunner:
        """The runner that all programs from ``build`` share."""
        return self._new_runner()

    def state(self, weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> nn.Module:
        """Build the module tree of a ``state_dict`` and the other tensors, on the device."""
        state = build_state(weights, others, self.manifest)
        if self._moves_state:  # not with ``to``, which fails on a tensor that has no values yet
            convert = getattr(state, torch_nn.CONVERT)
            convert(lambda tensor: tensor if tensor.is_meta else tensor.to(self._device))
        return state

    def build(self, state: nn.Module, options: TrackingOptions) -> Program:
        """Build a program that runs the graph on ``state``, once that has all of its weights."""
        return self._finish(Program(self.runner, state, options))

    def rebuild(self, state: nn.Module, options: TrackingOptions) -> Program:
        """Build a program whose recorded modules are real ones again, which its graph calls."""
        graph = in_place.editable_graph(self.exported)
        options = options | {"skip": self.manifest.skipped_tables()}
        modules = rebuild_modules(state, self.manifest)
        if "" in modules:  # the model itself has a serializer, and no graph is left to run
            return self._finish(as_program(modules[""], options))
        rebuilt_calls.call_modules(graph, self.manifest)
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            torch_nn.children(container(state, parent))[name] = module
        return self._finish(Program(self._new_runner(graph), state, options))

    def _new_runner(self, graph: fx.Graph | None = None) -> GraphRunner:
        runner = GraphRunner.of(self.exported, self.manifest.guards, graph)
        return runner if self._device == self._traced_on else runner.on(self._device)

    def _finish(self, program: Program) -> Program:
        unfilled.expect(program, self._device)
        manifest.remember(program, self.manifest)
        return program
