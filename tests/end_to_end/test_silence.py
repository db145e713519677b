"""A run that is fine prints nothing on stderr."""

import logging
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest

from rowdelta._compat import messages

SCRIPT = """
import copy, sys, warnings
import rowdelta, torch
from tests.support.models import collisions, recommenders
from tests.support.models.batches import request

class Mixed(torch.nn.Module):
    def __init__(self, hashed):
        super().__init__()
        self.sequence, self.processed = recommenders.Sequential(), recommenders.Processed(True)
        self.mch, self.hashed = collisions.Managed(), hashed
        self.gru = torch.nn.GRU(2, 2, batch_first=True)

    def forward(self, dense, features, raw):
        scale = torch.cond(dense.sum() > 0, lambda: torch.ones(1), lambda: torch.zeros(1))
        scores = self.sequence(dense, features) + self.processed(dense, features) * scale
        return scores, self.mch(raw), self.hashed(raw), self.gru(dense[:, None])[0]

def inputs(seed):
    return *request(seed)[0], collisions.features(collisions.traffic(seed))

def serve(name, model, served, example, other):
    exported = rowdelta.export(served, example)
    rowdelta.save(exported, f"{name}.pt2")
    if torch.__version__ >= "2.13":  # an older one complains of any file
        torch.export.load(f"{name}.pt2")
    with rowdelta.Publisher(rowdelta.track(model), name, program=f"{name}.pt2") as publisher:
        publisher.publish()
    with rowdelta.Replica.open(name) as replica:
        torch.testing.assert_close(replica(*other), served(*other))
        copy.deepcopy(replica.target)
    if "compile" in sys.argv and name == "quantized":
        rowdelta.aot_compile(exported, example, "compiled.pt2")
        rowdelta.aot_load("compiled.pt2")(*other)

# What the model's own constructor prints is not for rowdelta to hide.
with rowdelta._compat.messages.hidden(*rowdelta._compat.messages.BUILDING_HASH_ZCH):
    id_map = collisions.hashed() if torch.__version__ >= "2.13" else collisions.mch()
model = Mixed(collisions.Managed(id_map)).eval()
serve("mixed", model, model, inputs(0), inputs(1))
rowdelta.load("mixed.pt2", rebuild=True)(*inputs(2))
model = recommenders.Sequential().eval()
serve("quantized", model, recommenders.quantized(model, torch.qint8), inputs(0)[:2], inputs(1)[:2])
"""


@pytest.mark.host_only("a fresh process runs on the host")
@pytest.mark.parametrize("stage", ["serve", pytest.param("compile", marks=pytest.mark.slow)])
def test_many_kinds_of_model_from_import_to_a_request(stage, tmp_path):
    paths = [os.environ["PYTHONPATH"], str(Path(__file__).parents[2])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", SCRIPT, stage]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_only_that_message_is_hidden_on_that_thread_in_that_block(monkeypatch):
    logger, logged = logging.getLogger("noisy"), []
    monkeypatch.setattr(logger, "callHandlers", lambda record: logged.append(record.msg))

    def say(text):
        logger.warning(text)
        warnings.warn(text, stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        with messages.hidden(
            messages.HiddenMessage("noise", "noisy"), messages.HiddenMessage("noise")
        ):
            say("noise here")
            say("news")
            (thread := threading.Thread(target=say, args=["noise there"])).start()
            thread.join()
        say("noise later")
        assert warnings.filters == filters
    assert (
        logged == [str(each.message) for each in caught] == ["news", "noise there", "noise later"]
    )
