"""``rowdelta.aot_load``."""

from collections.abc import Sequence

import torch

from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path
from rowdelta.ir import arguments, package_recipe
from rowdelta.ir.package_recipe import PackageRecipe
from rowdelta.ir.pt2 import archive
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.program import Program, TrackingOptions
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike


def aot_load(
    path: PathLike,
    *,
    device: torch.device | str | None = None,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    num_runners: int = 1,
    storage_options: urls.StorageOptions = None,
) -> Program:
    """Load a package from ``aot_compile`` as a Program. It is native code, so you must trust it.

    A package without weights refuses requests until ``load_state_dict`` or a ``Replica`` has
    filled it.

    Args:
        path: The package's path or fsspec URL.
        device: Where to run it, among devices of the type that it was compiled for. By default,
            where it was compiled.
        mode: The tracking mode of ``program.tracker``.
        consumers: The consumers of ``program.tracker``.
        num_runners: The number of requests that can run at once.
        storage_options: Passed to fsspec.

    Raises:
        FormatError: The file is unreadable or damaged, or is not a compiled package.
        ArgumentError: The package cannot run on ``device``.
    """
    check_path("path", path)
    package_recipe.check_num_runners(num_runners)
    if device is not None:
        device = arguments.usable_device(device)
    source = urls.File(path, storage_options)
    options = TrackingOptions(mode=mode, consumers=consumers)
    with source.fetched() as local, archive.open_archive(local) as file:
        recipe = PackageRecipe(file, device, num_runners)
        with archive.blamed_on(source):
            runners = recipe.load_code(file)
            state = recipe.bind_new_state(file, runners.code, poison=True)
            program = recipe.build(runners, state, options)
            if poisoned := recipe.poisoned_names(runners.code):
                unfilled.expect_overwrite(program, state, poisoned)
    return program
