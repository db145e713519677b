import pytest
import torch

import rowdelta
from tests.support.models.batches import one
from tests.support.models.recommenders import USER, Small
from tests.support.oracles import read

WRONG = [object(), "wrong", b"x", 2.5, [[1], None], {"a": object()}, torch.ones(2, 2), len]

# For each function, arguments that are right.
CALLS = {
    "track": {"model": None, "mode": "id_only", "consumers": ["default"], "skip": []},
    "tracker_of": {"model": None},
    "add_consumer": {"name": "new"},
    "get_unique_ids": {"consumer": None, "peek": False},
    "get_unique": {
        "consumer": None,
        "top_percentage": 1,
        "per_table_percentage": None,
        "max_age": None,
        "peek": False,
    },
    "get_delta": {
        "consumer": None,
        "top_percentage": 1,
        "per_table_percentage": None,
        "max_age": None,
    },
    "get_raw_ids": {"consumer": None, "peek": False},
    "feature_stats": {"reset": False},
    "record_ids": {"kjt": None},
    "mark": {"fqn": USER, "ids": [1]},
    "clear": {"consumer": None},
}
ARE_NAMES = [("name", str), ("consumers", dict), ("skip", dict)]


@pytest.mark.parametrize(("name", "argument"), [(n, a) for n in CALLS for a in CALLS[n]])
def test_a_wrong_type_is_named_and_consumes_nothing(name, argument):
    tracker = rowdelta.track(model := Small(), "embedding")
    model(one([3]))
    function = getattr(tracker, name, None) or getattr(rowdelta, name)
    for wrong in WRONG:
        if (argument, type(wrong)) in ARE_NAMES:
            continue
        arguments = dict(CALLS[name])
        if "model" in arguments:
            arguments["model"] = Small()
        with pytest.raises(rowdelta.ArgumentError, match=argument):
            function(**{**arguments, argument: wrong})
    assert read(tracker)[USER] == [3]
