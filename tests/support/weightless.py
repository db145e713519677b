"""A program's way through a log, without the log."""

import torch

from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.ir.deploy.weightless import weightless_program_of
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.model.walk import view_of

SOURCE = "the program of commit 7"


def weightless_program(program, trainer, **options):
    return weightless_program_of(program, view_of(trainer), **options)


def builder(data, allow_pickle=False, allow_native=False, **options):
    defaults = {"device": torch.get_default_device(), "mode": "id_only", "consumers": ["default"]}
    permissions = LoadPermissions.of(allow_pickle, (), allow_native)
    return ProgramBuilder(data, SOURCE, permissions=permissions, **(defaults | options))


def filled(program, model):
    """With those of the model's tensors that the program has."""
    weights = model.state_dict()
    program.load_state_dict({key: weights[key] for key in program.state_dict()})
    program.tracker.clear()
    return program
