"""What a result should be, worked out with no code of rowdelta's."""

import torch


def looked_up(tables, *batches):
    """What a Python set says that the batches touch, given each table's features by fqn."""
    return {
        fqn: sorted({i for bags in batches for name in names for ids in bags[name] for i in ids})
        for fqn, names in tables.items()
    }


def read(tracker, *args, **kwargs):
    return {fqn: ids.tolist() for fqn, ids in tracker.get_unique_ids(*args, **kwargs).items()}


def state(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def same_state(a, b):
    a, b = (x if isinstance(x, dict) else x.state_dict() for x in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def difference(before, after, fqns):
    """The rows of each of these tables that differ, and the names of the other tensors that do."""
    ids, dense = {}, set()
    for name in before:
        differs, fqn = before[name] != after[name], name.removesuffix(".weight")
        if differs.any() and fqn in fqns:
            ids[fqn] = differs.any(1).nonzero().view(-1).tolist()
        elif differs.any():
            dense.add(name)
    return ids, dense


def train(model, optimizer, *inputs, **kwargs):
    """One step, which must move a weight."""
    before = state(model)
    optimizer.zero_grad()
    (model(*inputs, **kwargs) - 1).square().sum().backward()
    optimizer.step()
    assert not same_state(before, model)
