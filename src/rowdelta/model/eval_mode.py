"""Puts a model in eval mode, the mode that programs are traced in and replicas serve in."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from rowdelta.errors import ArgumentError
from rowdelta.model.view import ModelView


def enter(view: ModelView) -> None:
    """Call ``eval()`` on the model.

    Raises:
        ArgumentError: ``eval()`` changed a weight, as in a layer that merges an adapter into its
            weight. The model would misread a log, which holds the trainer's unmerged weights.
    """
    has_own_train = any(map(overrides_train, view.modules.values()))
    tensors = view.dense.items() if has_own_train else ()
    before = {name: get().detach().clone() for name, get in tensors if not get().is_meta}
    set_mode(view.root, training=False)
    for name, old in before.items():
        if not torch.allclose(view.dense[name](), old, rtol=0, atol=0, equal_nan=True):
            set_mode(view.root, training=True)
            raise ArgumentError(
                f"eval() rewrites {name!r}, so the model would misread the weights of a trainer. "
                "Have train() leave the weights as they are."
            )


@contextlib.contextmanager
def entered(view: ModelView) -> Iterator[None]:
    """Run a block in eval mode, and then give each module back the mode that it had."""
    modes = [(module, module.training) for module in view.root.modules()]
    try:
        enter(view)
        yield
    finally:
        for module, training in modes:  # parents first, since a call reaches their children too
            if module.training != training:
                set_mode(module, training)


def overrides_train(module: nn.Module) -> bool:
    """Return whether the user has overridden ``train``, which may then change more than a flag."""
    train = type(module).train
    return train is not nn.Module.train and not train.__module__.startswith("rowdelta.")


def set_mode(module: nn.Module, training: bool) -> None:
    """Call ``module.train(training)``, or set the flags directly if the module refuses."""
    try:
        module.train(training)
    except NotImplementedError:  # it holds the module of an ExportedProgram, which has no modes
        vars(module)["training"] = training
        for child in module.children():
            set_mode(child, training)
