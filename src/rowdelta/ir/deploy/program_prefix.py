"""Finds the module of a trainer's model that a program was exported from."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from rowdelta.errors import ArgumentError
from rowdelta.ir.pt2 import constants, wrapper_names
from rowdelta.kernels.addresses import share_memory
from rowdelta.model.view import ModelView
from rowdelta.specs import Schema, join


def find_prefix(
    program: ModelView,
    full_state: ModelView,
    tensors: Mapping[str, Tensor],
    trainer: ModelView,
    prefix: str | None,
) -> str:
    """Return what the trainer's names have in front of the program's, such as ``"model."``.

    Args:
        program: The state that the program's graph reads.
        full_state: All of the program's state.
        tensors: The program's ``state_dict``, if that is in memory.
        prefix: The user's answer, which is only checked.

    Raises:
        ArgumentError: The program fits under no prefix, or equally well under several.
    """
    if not program.tables:
        raise ArgumentError("the program reads no embedding table, so it cannot follow a log")
    if prefix is None:
        candidates = _candidates(program, trainer.schema)
    else:
        candidates = [prefix.removesuffix(".")]
    differences = {each: list(_differences(program, trainer.schema, each)) for each in candidates}
    matches = [each for each in candidates if not differences[each]]
    if not matches:
        nearest = min(candidates, key=lambda each: len(differences[each]))
        where = f"the trainer's {nearest!r}" if nearest else "the trainer's model"
        problem = f"the program does not fit {where}: {differences[nearest][0]}"
        if any(map(wrapper_names.has_wrapper, [*program.tables, *program.dense])):
            problem += ". It has a wrapper's names; export the model with rowdelta.export."
        raise ArgumentError(problem)
    if len(matches) > 1:
        matches = _likeliest(matches, full_state, tensors, trainer)
    if len(matches) > 1:
        raise ArgumentError(
            f"the program fits the trainer's model under each of {list(map(_as_prefix, matches))}; "
            "say which it was exported from, with Publisher(program_prefix=...)"
        )
    return _as_prefix(matches[0])


def _as_prefix(path: str) -> str:
    return f"{path}." if path else ""


def _candidates(program: ModelView, trainer: Schema) -> list[str]:
    """Return the root, and each path under which the trainer has a table of the program's."""
    found = {""}
    for fqn in trainer.tables:
        parts = fqn.split(".")
        for cut in range(1, len(parts) + 1):
            if ".".join(parts[cut:]) in program.tables:
                found.add(".".join(parts[:cut]))
    return sorted(found)


def _differences(program: ModelView, trainer: Schema, prefix: str) -> Iterator[str]:
    ours = program.schema
    for fqn, shape in ours.tables.items():
        name = join(prefix, fqn)
        unpruned = program.tables[fqn].spec.unpruned_rows, shape[1]
        pooling = (ours.pooling or {}).get(fqn)
        their_pooling = (trainer.pooling or {}).get(name)
        if name not in trainer.tables:
            yield f"the trainer has no table {name!r}"
        elif trainer.tables[name] not in (shape, unpruned):
            yield f"table {name!r} is {trainer.tables[name]}, but {shape} in the program"
        elif (name in trainer.id_maps) != (fqn in ours.id_maps):
            yield f"only one of them maps raw ids for table {name!r}"
        elif pooling and their_pooling and pooling.conflicts_with(their_pooling):
            yield f"table {name!r} is pooled by {their_pooling}, but by {pooling} in the program"
    for key, dense_shape in ours.dense.items():
        name = join(prefix, key)
        theirs = trainer.dense.get(name)
        if theirs is None and (table := trainer.fqn_of(name)) is not None:
            theirs = trainer.tables[table]  # a plain export does not describe every table
        if theirs is None:
            yield f"the trainer has no tensor {name!r}"
        elif theirs != dense_shape:
            yield f"tensor {name!r} is {theirs}, but {dense_shape} in the program"


def _likeliest(
    prefixes: list[str], full_state: ModelView, tensors: Mapping[str, Tensor], trainer: ModelView
) -> list[str]:
    """Keep the prefixes that share most memory, preferring those that fit the unread state too."""
    theirs = {name: get() for name, get in trainer.dense.items()}
    for fqn, table in trainer.tables.items():
        if table.shards:
            theirs[table.spec.state_key(fqn)] = table.shards[0].weight()
    shared = {
        prefix: sum(_is_shared(t, theirs.get(join(prefix, key))) for key, t in tensors.items())
        for prefix in prefixes
    }
    best = [prefix for prefix in prefixes if shared[prefix] == max(shared.values())]
    complete = [each for each in best if not any(_differences(full_state, trainer.schema, each))]
    best = complete or best
    first_names = {trainer.modules.get(prefix, prefix): prefix for prefix in reversed(best)}
    return sorted(first_names.values())  # a module with two names is as good under either


def _is_shared(ours: Tensor, theirs: Tensor | None) -> bool:
    if theirs is None or constants.lacks_values(ours) or constants.lacks_values(theirs):
        return False
    return share_memory(ours, theirs)
