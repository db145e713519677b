"""The cases that only ``--slow`` runs. A GPU runs them all without it."""

import collections
import os

# On the CPU, these tests run just enough cases to have each value of each parameter.
GRIDS = {
    "test_lost_data_gives_an_error_until_it_is_repaired",
    "test_a_new_generation_is_filled_beside_the_old_one",
    "test_a_loaded_program_computes_with_what_it_is_sent",
    "test_a_replica_matches_after_many_evictions",
    "test_any_one_file",
    "test_it_refuses_until_a_replica_fills_it_and_then_equals_the_trainer",
    "test_one_position_is_one_state",
    "test_stage",
}

# The cases of these tests that still run on the CPU, where it matters which. Inductor compiles one.
KEPT_ON_THE_CPU = {
    "test_a_killed_writer_leaves_all_of_a_commit_or_none": ["False"],
    "test_a_restart_takes_over_whatever_the_old_one_does_meanwhile": ["True"],
    "test_a_channel_can_go_back_three_times_whatever_retention_has_deleted": ["local"],
    "test_a_restart_overtakes_a_trainer_that_never_pauses": ["local-True", "s3-False"],
    "test_no_order_of_events_gives_a_wrong_answer": ["server-0", "cluster-1"],
    "test_compile_without_recompiles": [
        "deepfm-loaded",
        "sequence-eager",
    ],
}

# The same for the simulated device, where each op goes through Python. The other cases repeat
# these.
KEPT_ON_SIM = {
    "test_a_change_of_what_the_program_has_built_in_is_refused": ["True"],
    "test_a_full_disk_leaves_the_rows_pending": ["local-False-0", "local-True-3"],
    "test_a_loaded_program_computes_with_what_it_is_sent": ["processed-False", "sequence-True"],
    "test_a_method_is_a_program_that_follows_the_whole_model": ["encode"],
    "test_a_model_that_mixes_examples_is_found_out": ["attention-True", "the neighbour-False"],
    "test_a_publisher_whose_store_hangs": ["write"],
    "test_a_replica_matches_after_many_evictions": ["eager-False", "loaded-True"],
    "test_a_restart_overtakes_a_trainer_that_never_pauses": ["local-True"],
    "test_a_restart_that_is_outrun_claims_the_log": ["one commit-write"],
    "test_a_rollout_that_fails_leaves_the_old_program_serving": ["data"],
    "test_a_store_that_fails_during_a_restart": ["write-False-0"],
    "test_an_altered_table_exports_as_it_runs_and_is_not_rebuilt": ["alter_padding"],
    "test_an_unseen_write_is_found_by_the_slices_alone": [
        "ebc.embedding_bags.item-49-int8",
        "ebc.embedding_bags.user-0-exact",
    ],
    "test_any_example_gives_a_program_for_any_request": ["example2"],
    "test_compile_without_recompiles": ["deepfm-eager"],
    "test_export_leaves_the_model_as_it_found_it": ["sequence"],
    "test_hash_zch_with_seeded_identities": ["eager", "loaded"],
    "test_history_that_cannot_be_folded_is_followed_by_a_snapshot": ["local-file"],
    "test_it_answers_and_captures_as_a_replica_in_memory_does": ["dlrm", "plain"],
    "test_it_answers_as_the_model_does_on_quantized_rows": ["sequence"],
    "test_it_exports_without_a_warm_up_and_follows_a_log": ["sequence", "weighted"],
    "test_it_refuses_until_a_replica_fills_it_and_then_equals_the_trainer": [
        "dlrm-True",
        "processed-False",
    ],
    "test_lookups_match_a_python_set_and_tracking_is_invisible": ["False-dtype0", "True-dtype1"],
    "test_one_position_is_one_state": [
        "{'skip': ['user']}-fp16-torch.float32",
        "{'top_percentage': 0.3}-int8-torch.float32",
        "{}-exact-torch.bfloat16",
    ],
    "test_only_pooled_features_need_inverse_indices": ["4"],
    "test_patched_rows_equal_a_fresh_quantization": [
        "dtype0-eager",
        "dtype1-eager",
        "dtype1-exported",
        "dtype2-eager",
    ],
    "test_stage": [
        "deepfm-plain_strict_saved",
        "dlrm-decomposed",
        "dlrm-unflattened",
        "processed-rebuilt",
        "sequence-module",
        "sequence-saved",
    ],
    "test_the_replica_ends_identical": ["adam", "sparse_adam"],
    "test_tied_weights_have_one_state_under_all_their_names": [
        "options0-head",
        "options1-table",
        "options2-table",
    ],
    "test_training_a_loaded_program": ["sequence"],
    "test_two_names_and_regions": ["Regions-False"],
    "test_unflatten_of_a_module_that_is_called_three_times": ["bags-kept5-False", "ids-kept2-True"],
    "test_what_cannot_be_resumed_gets_a_snapshot": ["shape"],
}


def among(items, device):
    """Those of pytest's items that are slow on the device of this name."""
    if device == "cpu":
        slow = _marked(items, "slow") | _in_memory_beside_s3(items)
        others = [item for item in items if item not in slow]
        return slow | _beyond_a_cover(others) | _not_kept(others, KEPT_ON_THE_CPU)
    if device == "sim":
        # No store touches the device.
        remote = {item for item in items if _params(item).get("url", "local") != "local"}
        return remote | _marked(items, "slow", "slow_on_sim") | _not_kept(items, KEPT_ON_SIM)
    return set()


def _in_memory_beside_s3(items):
    """``memory://`` stands in for an object store. Outside tests/log, a real one replaces it."""
    if "ROWDELTA_TEST_S3" not in os.environ:
        return set()
    in_memory = [item for item in items if _params(item).get("url") == "memory"]
    return {item for item in in_memory if item.path.parent.name != "log"}


def _marked(items, *names):
    return {item for item in items if any(map(item.get_closest_marker, names))}


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _not_kept(items, kept):
    listed = [item for item in items if item.originalname in kept]
    return {item for item in listed if item.callspec.id not in kept[item.originalname]}


def _beyond_a_cover(items):
    grids = collections.defaultdict(list)
    for item in items:
        if item.originalname in GRIDS:
            grids[item.path, item.originalname].append(item)
    return {item for cases in grids.values() for item in set(cases) - _cover(cases)}


def _cover(cases):
    """A few of the cases that have every value between them, each about equally often."""
    values = {case: {(name, repr(v)) for name, v in _params(case).items()} for case in cases}
    missing, uses, chosen = set().union(*values.values()), collections.Counter(), set()

    def worth(case):
        return len(values[case] & missing), -sum(uses[value] for value in values[case])

    while missing:
        best = max(cases, key=worth)
        chosen.add(best)
        uses.update(values[best])
        missing -= values[best]
    return chosen
