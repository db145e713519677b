"""Counts syncs, launches and copies on a real GPU."""

import contextlib
import json
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.devices.spending import UNCOUNTED, calling_line, this_thread, uncounted

_SYNC_WARNING = "called a synchronizing CUDA operation"


@contextlib.contextmanager
def metered(spent):
    with _traced(spent), _syncs_noted(spent):
        yield


@contextlib.contextmanager
def _syncs_noted(spent):
    def note():
        if this_thread.is_counted:
            spent.sync_sites.append(calling_line())

    def noting(function):
        def noted(*args, **kwargs):
            note()
            return function(*args, **kwargs)

        return noted

    def show(message, *args, **kwargs):
        if _SYNC_WARNING in str(message):
            note()
        else:
            show_others(message, *args, **kwargs)

    class Event(torch.Event):
        synchronize = noting(torch.Event.synchronize)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", message=f".*{_SYNC_WARNING}")
        show_others, warnings.showwarning = warnings.showwarning, show

        # The debug mode reports waits for a stream, but none for a device or an event.
        for owner in (torch.cuda, torch.accelerator, torch.cuda.Event):
            stack.enter_context(mock.patch.object(owner, "synchronize", noting(owner.synchronize)))
        stack.enter_context(mock.patch.object(torch, "Event", Event))

        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        yield


@contextlib.contextmanager
def _traced(spent):
    """The profiler sees the device's work whichever thread asked for it."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        # A profiler that cannot reach the driver reports nothing, which would meet any budget.
        with uncounted():
            torch.ones(1, device="cuda")
        yield
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    if not any(event.get("cat") == "kernel" for event in events):
        raise RuntimeError("torch.profiler saw no CUDA kernel, so it cannot count launches here")
    add_trace(spent, events)


def add_trace(spent, events):
    """Add the launches and copies among the events of a Chrome trace."""
    left_out = _uncounted_calls(events)
    for event in events:
        if event.get("cat") not in ("kernel", "gpu_memset", "gpu_memcpy"):
            continue
        if event["args"].get("correlation") in left_out:
            continue
        if event["name"].startswith("Memcpy DtoH"):
            spent.copies_to_host += 1
            spent.bytes_to_host += event["args"]["bytes"]
        elif event["name"].startswith("Memcpy HtoD"):
            spent.copies_to_device += 1
            spent.bytes_to_device += event["args"]["bytes"]
        else:
            spent.launches += 1


def _uncounted_calls(events):
    """The correlation ids of the calls into CUDA that were made under ``uncounted``."""
    spans = [
        (event["ts"], event["ts"] + event["dur"])
        for event in events
        if event.get("cat") == "user_annotation" and event["name"] == UNCOUNTED
    ]
    return {
        event["args"]["correlation"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
        and any(start <= event["ts"] <= end for start, end in spans)
    }
