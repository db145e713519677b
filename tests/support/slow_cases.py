"""What ``--device sim`` leaves to ``--slow``, since each op there goes through Python."""

# The cases of these tests that still run. The others repeat them, or test the log and not a device.
KEPT = {
    "test_a_compact_beside_retention_leaves_a_sound_log": [],
    "test_a_loaded_program_computes_with_what_it_is_sent": ["processed-False", "sequence-True"],
    "test_a_reader_beside_a_training_thread_sees_no_hidden_write": [],
    "test_a_replica_matches_after_many_evictions": ["loaded-True", "eager-False"],
    "test_a_restart_takes_over_whatever_the_old_one_does_meanwhile": [],
    "test_a_restart_that_wipes_the_log_fences_the_old_trainer": [],
    "test_a_rollback_succeeds_with_its_files_or_fails": [],
    "test_any_one_file": [],
    "test_compile_without_recompiles": ["deepfm-eager"],
    "test_export_leaves_the_model_as_it_found_it": ["sequence"],
    "test_memory_follows_the_pending_rows": [],
    "test_names_and_settings_are_only_text": [],
    "test_one_position_is_one_state": [
        "{'skip': ['user']}-fp16-torch.float32",
        "{'top_percentage': 0.3}-int8-torch.float32",
        "{}-exact-torch.bfloat16",
    ],
    "test_stage": [
        "deepfm-plain_strict_saved",
        "dlrm-decomposed",
        "dlrm-unflattened",
        "processed-rebuilt",
        "sequence-module",
        "sequence-saved",
    ],
    "test_the_file_holds_no_example_data_and_no_marks": [],
    "test_the_replica_ends_identical": ["adam", "sparse_adam"],
    "test_threads_that_serve_while_another_reads_lose_no_id": [],
    "test_training_a_loaded_program": ["sequence"],
}


def includes(item):
    case = getattr(item, "callspec", None)
    if case and case.params.get("url", "local") != "local":  # no store touches the device
        return True
    if item.originalname not in KEPT:
        return False
    return case is None or case.id not in KEPT[item.originalname]
