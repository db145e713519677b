"""Refuses to publish once the trainer's attributes differ from those built into its programs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rowdelta._compat import torch_nn
from rowdelta.errors import ExportError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.model import attributes, eval_mode
from rowdelta.model.storage import id_maps
from rowdelta.model.view import ModelView
from rowdelta.publisher.commit.program_files import StoredProgram
from rowdelta.specs import is_within, join


class AttributeCheck:
    """Compares the trainer's attributes with the values that its programs have built in.

    Args:
        allowed: The attributes that may change, each with all that lies inside it.
    """

    def __init__(self, view: ModelView, allowed: Sequence[str]) -> None:
        self._view = view
        # Id maps are exempt too, since their constants differ from shard to shard.
        managed = [fqn for fqn, table in view.tables.items() if table.id_map is not None]
        self._exempt = [*allowed, *(p for p in map(id_maps.locate, managed) if p is not None)]
        self._built_in: list[dict[str, str]] = []  # for each program, by the trainer's names
        self._large: dict[str, tuple[int, int | None]] = {}  # address and version, when last hashed

    def expect(self, programs: Mapping[str, StoredProgram]) -> None:
        """Check the trainer against these programs, now and at every later ``run``.

        If it is not known which attributes a program has read, it may have read any. Those then
        have to keep the values that they have now.
        """
        self._built_in, self._large = [], {}
        for file, _, program in programs.values():
            prefix = file.prefix.removesuffix(".")
            digests = {join(prefix, name): d for name, d in program.built_in.items()}
            if not program.knows_attributes:
                settings = self._settings().items()
                inside = {name: value for name, value in settings if is_within(name, prefix)}
                digests = transfer.run(attributes.digests_of(inside)) | digests
            self._built_in.append({k: d for k, d in digests.items() if self._is_checked(k)})
        transfer.run(self.run())

    def run(self, is_thorough: bool = False) -> Task[dict[str, str]]:
        """Raise ExportError for an attribute that has changed. It takes one sync.

        Args:
            is_thorough: Also hash the large tensors whose version counters show no write.

        Returns:
            Digests of the trainer's settings, for replicas that bring a program of their own.
        """
        tasks: list[Task[Any]] = [attributes.digests_of(self._settings())]
        tasks += [self._changed(built_in, is_thorough) for built_in in self._built_in]
        digests, *changed = yield from transfer.together(tasks)
        for built_in, names in zip(self._built_in, changed, strict=True):
            if names and any(map(eval_mode.overrides_train, self._view.modules.values())):
                with eval_mode.entered(self._view):  # the mode may be all that differs
                    names = transfer.run(self._changed(built_in, is_thorough))
            if names:
                raise ExportError(
                    f"{names[0]!r} has another value than the program has built in, and no log "
                    "carries it, so nothing is published. Keep it in a persistent buffer, or "
                    "export the model again. If no output depends on it, name it in allow_changed."
                )
        return digests

    def _changed(self, built_in: Mapping[str, str], is_thorough: bool) -> Task[list[str]]:
        """Find the attributes that differ. Those that only the exported model has are skipped."""
        values = {name: attributes.find(self._view, name) for name in built_in}
        values = {name: value for name, value in values.items() if attributes.has_values(value)}
        stamps = {
            name: (value.data_ptr(), torch_nn.version(value))
            for name, value in values.items()
            if isinstance(value, Tensor) and not attributes.is_setting(value)
        }
        for name, stamp in stamps.items():
            if not is_thorough and self._large.get(name) == stamp:
                del values[name]
        now = yield from attributes.digests_of(values, like=built_in)
        changed = [name for name, digest in now.items() if digest != built_in[name]]
        self._large |= stamps
        for name in changed:
            self._large.pop(name, None)
        return changed

    def _settings(self) -> dict[str, Any]:
        settings = attributes.settings_of(self._view)
        if not self._exempt:
            return settings
        return {name: value for name, value in settings.items() if self._is_checked(name)}

    def _is_checked(self, name: str) -> bool:
        return not any(is_within(name, outer) for outer in self._exempt)
