"""The CPU's kernel that captures and looks up. tests/kernels has the other two backends."""

import threading

import pytest
import torch

from rowdelta._compat import torch_threads
from rowdelta.errors import ArgumentError
from rowdelta.kernels.cpu import pooling
from rowdelta.kernels.lookup_plan import FLOAT32, MEAN, SUM
from rowdelta.ops import lookup, tracked_lookup
from rowdelta.ops.library import mute
from tests.support.models.lookups import (
    ALL_DTYPES,
    Case,
    Kind,
    check_lookups,
    check_pooling,
    check_sequences,
    same_bits,
)


@pytest.fixture
def no_aten(monkeypatch):
    monkeypatch.setattr(lookup, "reference", None)
    monkeypatch.setattr(tracked_lookup.TrackedSequences, "_reference", None)


def test_it_gives_torchs_bits_and_marks_each_id(no_aten):
    check_lookups(range(150), "cpu", exact=True)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_long_bags_and_values_that_overflow_or_are_not_finite(dtype, no_aten):
    table = torch.rand(8, 20).to(dtype)
    table[4], table[5], table[6] = torch.finfo(dtype).max, torch.inf, torch.nan
    table[7] = torch.finfo(dtype).smallest_normal / 4
    bags = [[1, 2, 3] * 683, [0] * 257, [4, 4], [5, 1], [6], [7, 7, 7]]  # 2,049 is no float16
    values, lengths = torch.tensor(sum(bags, [])), torch.tensor([len(bag) for bag in bags])  # noqa: RUF017
    for mode, name in ((SUM, "sum"), (MEAN, "mean")):
        wanted = torch.nn.functional.embedding_bag(
            values, table, lengths.cumsum(0) - lengths, mode=name
        )
        found = lookup.op([table], values, lengths, None, [0, 0, mode], 1)
        torch.testing.assert_close(found, wanted.float(), rtol=0, atol=0, equal_nan=True)


def test_any_number_of_widths_shares_a_few_loops():
    loops = {pooling.loop_for(width, FLOAT32, 8, False).address for width in range(1, 2000)}
    assert len(loops) == 6


@pytest.mark.parametrize("threads", [2, 5])
def test_a_large_batch_is_shared_among_torchs_threads(threads, no_aten, monkeypatch):
    teams, run, before = [], torch_threads.run_on_each, torch.get_num_threads()
    monkeypatch.setattr(
        torch_threads, "run_on_each", lambda *args: (teams.append(args[0]), run(*args))
    )
    torch.set_num_threads(threads)
    try:
        for seed in range(4):
            check_pooling(Case(seed, Kind(), batch=2001), exact=True)
            check_sequences(Case(seed, Kind(), batch=2001))
        check_pooling(Case(0, Kind(), batch=3), exact=True)
    finally:
        torch.set_num_threads(before)
    assert teams == [threads] * 12


def test_requests_overlap_and_lose_no_count():
    case, results = Case(1, Kind(), batch=300), []

    def serve():
        results.extend(tracked_lookup.pooling_op(*case.pooling_arguments()) for _ in range(50))

    threads = [threading.Thread(target=serve) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 200 and all(same_bits(r, results[0]) for r in results)
    assert case.counts.any() and not (case.counts % 200).any()
    case.counts //= 200
    case.check_captured()


@pytest.mark.parametrize("out_of_range", [-1, 2000, 2**40, -(2**63)])
def test_an_id_out_of_range_is_counted_and_raises_torchs_error(out_of_range):
    case = Case(1, Kind(), batch=19)
    case.values[::5] = out_of_range
    with pytest.raises((RuntimeError, IndexError)) as wanted:
        case.pooled_by_torch()
    with pytest.raises(wanted.type, match=r"out of|in the range|valid range"):
        tracked_lookup.pooling_op(*case.pooling_arguments())
    assert case.counts[:, 1].all()
    case.check_captured()
    with pytest.raises(IndexError):
        tracked_lookup.sequences_op(*case.sequence_arguments())
    case.check_captured()


@pytest.mark.parametrize("change", [-9, 1, 2**31 - 9])
def test_malformed_lengths_are_captured_as_far_as_they_go_and_refused(change):
    case = Case(1, Kind(), batch=19)
    case.lengths[3] += change
    with pytest.raises(ArgumentError, match="length"):
        tracked_lookup.pooling_op(*case.pooling_arguments())
    case.check_captured()


def test_muted_marks_stay_clean(no_aten):
    case = Case(1, Kind(), batch=19)
    with mute([case.marks]):
        assert same_bits(
            tracked_lookup.pooling_op(*case.pooling_arguments()), case.pooled_by_torch()
        )
    assert not case.marks.any() and not case.counts.any()


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.half(),
        lambda table: table.double(),
        lambda table: table.t().contiguous().t(),
        lambda table: table[:, :18],
        lambda table: table[:1].expand_as(table),
        lambda table: table + 1,
    ],
)
def test_tables_may_change_between_calls(change):
    case = Case(1, Kind(), batch=19)
    check_pooling(case, exact=True)
    for table in case.weights:
        table.data = change(table)
    check_pooling(case, exact=True)
    check_sequences(case)


def test_a_table_that_shrinks_in_place_refuses_its_lost_rows():
    case = Case(1, Kind(), batch=19)
    check_pooling(case, exact=True)
    for table in case.weights:
        table.data = table[:1]
    with pytest.raises(RuntimeError):
        tracked_lookup.pooling_op(*case.pooling_arguments())


def test_a_batch_need_not_be_contiguous(no_aten):
    case = Case(2, Kind((20,), id_dtype=torch.int32, weighted=True), batch=19)
    for name in ("values", "lengths", "scales"):
        setattr(case, name, getattr(case, name).repeat_interleave(2)[::2])
    case.scales = case.scales.double()
    check_pooling(case, exact=True)


def test_the_ops_are_sound():
    case = Case(1, Kind(), batch=3)
    torch.library.opcheck(tracked_lookup.pooling_op, case.pooling_arguments())
    torch.library.opcheck(tracked_lookup.sequences_op, case.sequence_arguments())
