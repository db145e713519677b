import threading

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import rowdelta
from rowdelta.publisher.streamer import _DeviceBatch
from tests.support.streaming import Recorder, check_bare_kernel, check_split, streamer


def test_rows_are_copied_split_and_kept_in_order():
    check_split(torch.get_default_device())


def test_a_full_queue_pushes_back_and_drops_nothing():
    sink = Recorder()
    sink.gate.clear()
    stream = streamer(sink, max_queue_bytes=25_000)
    producer = threading.Thread(
        target=lambda: [stream.stream(torch.tensor([i]), torch.ones(1, 2500)) for i in range(10)]
    )
    producer.start()
    while not stream.queued_bytes:
        producer.join(0.01)
    with pytest.raises(rowdelta.StreamError, match="still queued"):
        stream.flush(timeout=0.2)
    assert producer.is_alive() and stream.queued_bytes <= 25_000
    sink.gate.set()
    producer.join()
    stream.close()
    assert [rows.ids.item() for _, rows in sink.calls] == list(range(10))
    with pytest.raises(rowdelta.StreamError, match="closed"):
        stream.stream(torch.tensor([1]), torch.ones(1, 2))


def test_retries_and_then_the_sinks_failure():
    with streamer(sink := Recorder([OSError("busy")] * 2), retries=2) as stream:
        stream.stream(torch.tensor([1]), torch.ones(1, 2))
    assert len(sink.calls) == 1

    for failures in ([OSError("down")] * 3, [KeyError("down")]):
        stream = streamer(sink := Recorder(failures), retries=2)
        stream.stream(torch.tensor([1]), torch.ones(1, 2))
        later = lambda s=stream: s.stream(torch.tensor([2]), torch.ones(1, 2))  # noqa: E731
        for call in (stream.flush, later, stream.close):
            with pytest.raises(rowdelta.StreamError, match=r"sink failed.*down"):
                call()
        assert not sink.calls


@pytest.mark.host_only("for tensors on a device, a later call raises")
def test_bad_input():
    with streamer(sink := Recorder()) as stream:
        for args, message in [
            ((torch.tensor([1, 10]), torch.ones(2, 2)), "index 10 lies in no table"),
            ((torch.tensor([-1]), torch.ones(1, 2)), "index -1"),
            ((torch.tensor([1]), torch.ones(2, 2)), "one row for each"),
            ((torch.tensor([1]), torch.ones(1, 2), None, 2), "count is 2"),
        ]:
            with pytest.raises(rowdelta.ArgumentError, match=message):
                stream.stream(*args)
    assert not sink.calls
    with pytest.raises(rowdelta.ArgumentError, match=r"'b'.*overlaps"):
        rowdelta.RawEmbeddingStreamer(["a", "b"], [0, 5], [6, 6], sink)


@pytest.mark.host_only("FBGEMM's training kernels")
def test_a_bare_fbgemm_kernel(tmp_path):
    check_bare_kernel(EmbeddingLocation.HOST, tmp_path)


def test_a_batch_from_a_device_resumes_at_the_table_that_failed():
    class FailsOnce(Recorder):
        def write(self, table, rows):
            self.failures = [OSError("busy")] if table == "b" and not failed else []
            failed.extend(self.failures)
            super().write(table, rows)

    failed, sink = [], FailsOnce()
    batch = {"indices": torch.tensor([24, 3]), "weights": torch.ones(2, 2)}
    with streamer(sink) as stream:  # what stream() does for CUDA tensors
        stream.submit(_DeviceBatch(stream._ranges, batch, sink).write)
        batch["indices"].zero_()
    assert failed and [(t, rows.ids.tolist()) for t, rows in sink.calls] == [("a", [3]), ("b", [4])]


@pytest.mark.host_only("FBGEMM's training kernels")
def test_one_table_of_a_bare_kernel_can_be_skipped():
    kernel = SplitTableBatchedEmbeddingBagsCodegen(
        [(9, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)] * 2, table_names=["a", "b"]
    )
    tracker = rowdelta.track(kernel, "embedding", skip=["a"])
    kernel(torch.tensor([1, 2]), torch.tensor([0, 1, 2])).sum().backward()
    assert {fqn: rows.ids.tolist() for fqn, rows in tracker.get_unique().items()} == {"b": [2]}
