"""Which tests `make quick` leaves to `make test`, so that it takes under two minutes on two cores."""

# Beginnings of test ids. These start processes, build many engines, or sweep over many graphs.
SLOW = (
    "tests/commands/test_fleet.py",
    "tests/commands/test_process.py",
    "tests/commands/test_terminal.py",
    "tests/debugging/test_dump_tensors.py",
    "tests/debugging/test_remedies.py",
    "tests/debugging/test_selftest.py",
    "tests/ends/test_decoding.py",
    "tests/evaluation/test_detection.py::test_each_form",
    "tests/evaluation/test_every_value.py::test_what_follows",
    "tests/evaluation/test_gates.py::test_a_final_choice_is_judged",
    "tests/evaluation/test_gates.py::test_a_gate_that_cannot_hold",
    "tests/evaluation/test_gates.py::test_samples_that_judge",
    "tests/evaluation/test_heads.py",
    "tests/evaluation/test_odd_outputs.py",
    "tests/execution/test_stages.py",
    "tests/gpu/",
    "tests/graph/passes/test_near_misses.py",
    "tests/graph/test_batching.py::test_no_random_graph",
    "tests/graph/test_parser_forms.py::test_the_sweep",
    "tests/graph/test_symbolic.py::test_random_programs",
    "tests/pipeline/test_accuracy_control.py",
    "tests/pipeline/test_calib_cache.py",
    "tests/pipeline/test_coverage.py",
    "tests/pipeline/test_failures.py::test_only_the_json",
    "tests/pipeline/test_formats.py",
    "tests/pipeline/test_narrow_miss.py",
    "tests/pipeline/test_preprocessing.py",
    "tests/pipeline/test_recheck.py",
    "tests/pipeline/test_reuse.py",
    "tests/plugins/test_plugins.py::test_bindings_that",
    "tests/plugins/test_plugins.py::test_creator_round_trips",
    "tests/profiling/test_profile_run.py",
    "tests/quantization/test_attention.py",
    "tests/quantization/test_formats.py",
    "tests/quantization/test_random_graphs.py",
    "tests/runtime/building/test_compile.py::test_a_tensorrt_that_cannot_start",
    "tests/runtime/test_bindings.py",
    "tests/search/test_calibration.py::test_auto_is_no_worse",
    "tests/search/test_calibration.py::test_memory",
    "tests/search/test_calibration.py::test_the_result_does_not_depend",
    "tests/test_benchmarks.py",
    "tests/test_examples.py",
    "tests/test_guides.py",
    "tests/test_ordinary_files.py",
    "tests/test_stored_0_2.py::test_a_tuning_folder",
    "tests/tuning/",
)
# These run all the same, so that accuracy control and tuning are covered.
KEPT = (
    "tests/pipeline/test_accuracy_control.py::test_a_gate_returns_only_the_worst_layer",
    "tests/tuning/test_tune.py::test_the_fastest_engine_is_written",
)


def slow_tests(items):
    """Yield those listed, those on real data, and all but the first case of a test that runs commands or builds."""
    seen = set()
    for item in items:
        function = item.nodeid.partition("[")[0]
        is_listed = function.startswith(SLOW) and not function.startswith(KEPT)
        if is_listed or "shared" in item.fixturenames or (function in seen and "no_gpu" in item.fixturenames):
            yield item
        seen.add(function)
