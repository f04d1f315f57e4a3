"""Which tests `make test` leaves to `make test-long`. Plain `pytest` runs them all."""

import zlib

WHOLE = """
    test_on_the_simulator test_ptxas_spills_nothing test_radv_spills_nothing
    test_parity_and_model_kernels_compile_and_assemble test_wide_kernels_compute_the_same
    test_a_training_step_takes_few_submits test_the_tiles_for_avx2 test_registered_devices
    test_entries_from_elsewhere_are_not_used test_damaged_entries_are_compiled_again
    test_six_processes_fill_it_at_once test_a_writer_that_is_killed_half_way
    test_one_warning_gives_a_command_that_mends_the_bundle test_collectives_and_ddp_options
    test_warmup_builds_the_module_or_says_why_not test_check_reports_parity_and_speed
    test_attention_is_as_near_to_exact_as_torchs test_a_damaged_library_is_not_loaded
    test_two_processes_match_one_on_the_whole_batch test_run_reaches_threads_and_children
    test_check_names_what_is_wrong test_matrix_units_that_are_wrong_are_dropped
    test_it_agrees_with_native test_the_validation_layer_finds_nothing
    test_dropout_only_sends_masks_to_the_device
    test_a_forked_child_uses_all_its_threads
    test_loops_stop_compiling
    test_sent_tensors_share_their_memory
""".split()
# Of these, and of each test's cases on another device than cpu, one case in so many stays.
SAMPLED = dict.fromkeys(["test_ordinary_values", "test_promotion", "test_workload"], 4)
SAMPLED |= dict.fromkeys(["test_entry", "test_habit", "test_public_methods"], 4)
SAMPLED |= dict.fromkeys(["test_near_the_true_value", "test_along_each_dimension", "test_tool"], 2)
ELSEWHERE = 16


def is_long(item):
    is_elsewhere = "vulkan" in item.name or "refbackend" in item.name
    share = ELSEWHERE if is_elsewhere else SAMPLED.get(item.originalname, 1)
    return item.originalname in WHOLE or zlib.crc32(item.name.encode()) % share > 0
