import torch

from rowdelta.kernels import geometry
from rowdelta.ops import capture, drain, lookup, raw_ids, rows
from tests.support.models.kernels import random_case


def test_opcheck():
    size, values, lengths, routes, num_keys = random_case(3)
    marks = torch.zeros(size, dtype=torch.uint8)
    counts = torch.zeros(len(routes) // 3, 2, dtype=torch.int64)
    torch.library.opcheck(capture.op, (marks, counts, values, lengths, routes, num_keys, "{}"))

    weights = [torch.randn(9, 4, requires_grad=True), torch.randn(9, 2, requires_grad=True)]
    ids, bags = torch.tensor([1, 2, 3, 3, 8]), torch.tensor([2, 0, 1, 2])
    torch.library.opcheck(lookup.op, (weights, ids, bags, None, [0, 0, 1, 1, 1, 0, 1, 0, 0], 2))
    scales = torch.rand(5, requires_grad=True)
    torch.library.opcheck(lookup.op, (weights, ids, bags, scales, [0, 0, 0, 1, 1, 0], 2))

    pairs = torch.zeros(65, 2, dtype=torch.int64)
    torch.library.opcheck(raw_ids.op, (pairs, torch.zeros(1, dtype=torch.int64), ids, ids))


def test_opcheck_of_the_delta_ops():
    marks = torch.zeros(geometry.allocate([9, 600])[1], dtype=torch.uint8)
    ids, counts = torch.tensor([1, 3, 8, 70]), torch.zeros(3, dtype=torch.int64)
    capture.run(marks, None, ids, None, [0, 0, 9, 0, 512, 600], 1)
    torch.library.opcheck(drain.op, (marks, [9, 600], torch.zeros(5, dtype=torch.int64), counts))

    weights = [torch.randn(9, 4), torch.randn(600, 2).half()]
    values = [torch.randn(4, 4), torch.randn(2, 2).half()]
    for op in (rows.gather_op, rows.patch_op):
        torch.library.opcheck(op, (weights, [ids, ids[2:].clone()], values))
