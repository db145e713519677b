"""The log lines and warnings of torch and TorchRec that say nothing about a run that is fine.

Each is hidden only around the call that causes it, and only on the thread that makes that call.
Unlike a private name, a message that a release drops or rewords raises no error.
"""

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class HiddenMessage(NamedTuple):
    """A log line or warning to hide, given as a pattern for its start.

    ``logger`` is the name of its logger, or None for a Python warning.
    """

    pattern: str
    logger: str | None = None


_SERIALIZER = "torch._export.serde.serialize"

# torch logs this about its own call, when the first KeyedJaggedTensor of a process is made.
FX_TRACING = HiddenMessage("is_fx_tracing will return true", "torch.fx._symbolic_trace")
IMPORTING = (
    # FBGEMM 1.6 does not list itself. A real mismatch with torch makes the import fail.
    HiddenMessage(r"(?s).*_fbgemm_torch_compat_table has no entry for 1\.6\.", "root"),
    # TorchRec scripts some of its functions, which torch 2.14 has deprecated.
    HiddenMessage("`torch.jit.script` is deprecated"),
)
EXPORTING = (
    # TorchRec's own feature processors call to_dict, which is slow only while it is traced.
    HiddenMessage("Trying to non-strict torch.export KJT to_dict", "root"),
    # torch raises this error too. export reports it, unless it was only trying another size.
    HiddenMessage("failed while attempting to run meta", "torch._subclasses.fake_tensor"),
    # TorchRec 1.6 calls these two itself.
    HiddenMessage("(guard_size_oblivious|_check_is_size) will be removed"),
)
SAVING = (
    # A torch.cond whose branches take no tensors. save checks that the result loads.
    HiddenMessage("Unsure how to serialize the given empty list", _SERIALIZER),
    # Overlapping views. torch is given no data to write: save adds that afterwards.
    HiddenMessage("No complete tensor found in the group"),
)
LOADING = (
    # Files of earlier releases, and of torch.export.save, have ranges for sizes that they lack.
    HiddenMessage("Symbol .* did not appear in the graph", _SERIALIZER),
    # torch 2.11 says these of each tensor without data, and of its own way of reading a file.
    HiddenMessage(
        r"Cannot call torch\.frombuffer\(\) on empty", "torch.export.pt2_archive._package"
    ),
    HiddenMessage("The given buffer is not writable"),
    # A file with such a pickle gets this far only under allow_pickle.
    HiddenMessage("Fallback to weights_only=False succeeded", _SERIALIZER),
)
# The constructor of HashZchManagedCollisionModule gives these two whatever its arguments.
BUILDING_HASH_ZCH = (
    HiddenMessage("Skipping validation on ManagedCollisionModule", "torchrec.modules.mc_modules"),
    HiddenMessage("To copy construct from a tensor"),
)
# TorchRec's sharded modules use what torch has deprecated. The demo trains such a model.
TRAINING_SHARDED = (
    HiddenMessage("`broadcast_buffers` is deprecated"),
    HiddenMessage(r"`torch\.distributed\.\w+` is deprecated"),
    HiddenMessage("Please use DTensor instead"),
    # TorchRec 1.6 gets these two from one call.
    HiddenMessage("`_get_pg_default_device` will be deprecated|Multiple backends are registered"),
)


def about_assigning(attributes: Iterable[str]) -> HiddenMessage:
    """Return export's warning that the model has set these tensor attributes, and no others.

    That includes the lists of parameters that ``nn.LSTM`` and ``nn.GRU`` make anew.
    """
    names = [r"\S+\._flat_weights\[\d+\]", *(re.escape(f"self.{name}") for name in attributes)]
    return HiddenMessage(
        f"The tensor attributes? (({'|'.join(names)}),? )+(was|were) assigned during"
    )


class _ThreadFilter(threading.local):
    """Matches the messages that the present thread hides, for logging and for warnings."""

    messages: tuple[HiddenMessage, ...] = ()

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.match(str(record.msg), record.name)

    def match(self, text: str, logger: str | None = None) -> bool:
        return any(each.logger == logger and re.match(each.pattern, text) for each in self.messages)


_FILTER = _ThreadFilter()


@contextlib.contextmanager
def hidden(*messages: HiddenMessage) -> Iterator[None]:
    """Hide these messages on this thread, until the block ends."""
    for message in messages:
        if message.logger is not None:  # the filter stays, but hides nothing outside a block
            logging.getLogger(message.logger).addFilter(_FILTER)
    # warnings.catch_warnings would undo what other threads do to the filters meanwhile.
    filters: Any = warnings.filters
    entry, before = ("ignore", _FILTER, Warning, None, 0), _FILTER.messages
    try:
        _FILTER.messages = before + messages
        filters.insert(0, entry)
        yield
    finally:
        _FILTER.messages = before
        with contextlib.suppress(ValueError):  # after warnings.resetwarnings
            filters.remove(entry)
