"""Which tests each tier of scripts/test runs. The tier "all" runs every one, on every engine.

A name is a file or a test below tests/, and `*` stands for anything. A test that is not named here
is in the default tier.
"""

from fnmatch import fnmatchcase
from itertools import islice
from zlib import crc32

from tests.support.backends.engines import ENGINES

# Only --all installs what these need: a big program, or the reference environment.
NEEDS_MORE = [
    "api/test_releases.py::test_helm_values_give_the_same_objects",
    "api/test_text_generation.py::test_generate*",
    "api/test_text_generation.py::test_alternatives_and_prompt_scores",
    "api/test_text_generation.py::test_chat",
    "api/test_text_generation.py::test_*_have_the_clients_own_types",
    "clients/*",
    "deploy/test_chart.py",
    "deploy/test_cluster.py",
    "deploy/test_image.py",
    "deploy/test_live.py",
    "deploy/test_monitoring.py",
    "deploy/test_start.py",
    "real/test_hosted_llamacpp.py",
    "real/test_llamacpp_setups.py",
    "real/test_llamaindex.py",
    "real/test_lm_eval.py",
    "real/test_log_likelihoods.py",
    "real/test_ollama.py",
    "real/test_playground.py",
    "real/test_tgi_clients.py",
    "real/test_vector_engines.py",
    "real/test_vision.py",
    "unit/test_histories.py::test_real_templates",
    "unit/test_parsing_fixtures.py",
    "unit/test_shape.py::test_each_python_parses_a_regex_alike",
    "unit/test_templates.py::test_a_real_model_from_the_hub",
    "unit/test_templates.py::test_every_place_a_template_can_be_kept",
]

# Each costs seconds, and a quicker test of the same area stays in the default tier.
SLOW = [
    "api/test_bad_requests.py::test_a_body_of_millions_of_numbers_is_refused",
    "api/test_families.py::test_only_an_unknown_call_syntax_is_a_warning",
    "api/test_load.py::test_large_refused_requests_do_not_pile_up_in_memory",
    "api/test_load.py::test_streams_that_end_in_every_way_leave_nothing_behind",
    "api/test_messages.py::test_a_silent_stream_sends_pings",
    "api/test_responses_for_agents.py::test_two_gateways_share_items_through_redis",
    "api/test_start_up.py::test_a_backend_that_is_still_loading_is_waited_for",
    "api/test_tgi_routes.py::test_template_inputs_and_the_first_model_as_the_default",
    "api/test_tracing.py::test_every_process_flushes_at_shutdown",
    "api/test_tracing.py::test_nothing_is_imported_while_it_is_off",
    "api/test_tracing.py::test_without_the_extra_start_up_says_what_to_install",
    "fleet/test_benchmarks.py",
    "fleet/test_connections.py::test_waiting_for_the_gateway_is_no_stalled_upload",
    "fleet/test_crashes.py",
    "fleet/test_hub.py",
    "fleet/test_memory.py::test_a_stream_with_logprobs_*",
    "fleet/test_outside.py",
    "fleet/test_flush.py::test_every_answer_goes_and_all_else_stays",
    "fleet/test_https.py::test_https_is_served_*",
    "fleet/test_https.py::test_unfinished_handshakes_*",
    "fleet/test_processes.py::test_workers_that_die_at_once_*",
    "fleet/test_reloading.py::test_a_*",
    "fleet/test_reloading.py::test_traffic_moves_*",
    "fleet/test_runbook.py",
    "fleet/test_status.py::test_it_*",
    "fleet/test_status.py::test_load_*",
    "fleet/test_status.py::test_the_command_*",
    "fleet/test_pressure.py::test_a_slow_reader_that_leaves_frees_its_backend",
    "fleet/test_processes.py::test_a_large_reply_that_is_read_late_is_not_cut",
    "fleet/test_processes.py::test_a_reader_that_never_reads_does_not_hold_up_the_exit",
    "fleet/test_processes.py::test_a_second_gateway_cannot_join_the_workers_port",
    "fleet/test_processes.py::test_workers_finish_their_streams_and_end_with_a_killed_supervisor",
    "fleet/test_redis_layouts.py::test_a_unix_socket",
    "fleet/test_replicas.py::test_two_gateways_keep_a_conversation_on_one_replica",
    "real/test_agents.py",
    "real/test_anthropic.py",
    "real/test_doctor.py",
    "real/test_grammar_on_llamacpp.py",
    "real/test_install.py::test_from_a_*",
    "real/test_llamacpp.py",
    "real/test_local_encoders.py",
    "real/test_local_engine.py",
    "real/test_local_reload.py",
    "real/test_local_sources.py",
    "real/test_manual.py::test_python_examples",
    "unit/test_seams.py::test_on_real_tokenizers",
    "unit/test_grammar_engines.py::test_a_large_schema_still_binds_names_and_types",
    "unit/test_grammar_engines.py::test_numbers_are_bounded_exactly",
    "unit/test_grammar_engines.py::test_real_schemas_compile_and_steer",
    "unit/test_grammar_json.py::test_any_schema_is_refused_or_gives_usable_forms",
    "unit/test_grammar_regex.py::test_garbage_is_compiled_or_refused",
    "unit/test_grammar_regex.py::test_only_an_engine_that_needs_an_automaton_refuses_a_large_one",
]

# In the default tier, although their files are not.
KEPT = [
    "deploy/test_chart.py::test_every_value_is_in_the_schema_the_tests_and_the_manual",
    "deploy/test_chart.py::test_the_versions_are_the_gateways",
    "deploy/test_monitoring.py::test_the_manual_lists_the_real_alerts",
    "fleet/test_crashes.py::test_ten_tries_*",
    "fleet/test_outside.py::test_dns_*",
    "real/test_llamacpp.py::TestLocal::test_a_schema_is_obeyed",
    "real/test_llamacpp.py::TestLocal::test_logprobs",
    "real/test_llamacpp.py::TestLocal::test_the_question_gets_a_clean_answer_and_true_usage",
    "real/test_local_sources.py::test_choice_of_file",
    "real/test_local_sources.py::test_no_clear_choice_is_an_error",
]

# Each case of these costs much, and is like the others: another seed, say. Only one case runs.
ONE_CASE = [
    "unit/test_linear_work.py::test_work_is_linear_and_comes_in_short_turns",
    "api/test_cache.py::test_any_difference_in_the_payload_is_another_entry",
    "api/test_doctor.py::test_the_last_line_serves_the_backend_and_holds_no_secret",
    "api/test_redis.py::test_another_gateway_shares_entries_unless_its_answers_differ",
    "api/test_server_flags.py::test_both_name_what_is_missing",
    "api/test_start_up.py::test_a_wrong_command_says_what_to_change",
    "api/test_start_up.py::test_the_gateway_starts_before_its_backend_and_says_how_to_ask",
    "fleet/test_garbage.py",
    "fleet/test_pressure.py::test_a_slow_reader_slows_its_own_backend_stream",
    "fleet/test_processes.py::test_sigterm",
    "fleet/test_redis_layouts.py::test_a_cluster_that_loses_a_node",
    "fleet/test_redis_layouts.py::test_one_server",
    "fleet/test_redis_layouts.py::test_sentinel_failover",
    "recorded/test_tgi.py::test_flan_t5_gives_tgis_own_text",
    "unit/test_cleaner.py::test_any_split_gives_the_answer_that_the_rules_give",
    "unit/test_grammar_regex.py::test_every_form_means_the_same",
    "unit/test_parsing.py::test_garbage_leaks_no_marker_and_passes_no_broken_call",
]

# These check what a dialect sends or reads, so the default tier runs each on every engine.
ENGINE_MATTERS = [
    "api/test_capabilities.py",
    "api/test_contract_formats.py",
    "api/test_contract_prompts.py",
    "api/test_contract_sampling.py",
    "api/test_contract_text.py",
    "api/test_engine_fields.py",
    "api/test_scoring.py",
    "fleet/test_failover.py",
]
ENGINE_PARAMETERS = ["engine", "served", "thinker"]

# The fast tier is the default tier's part of these. None needs Redis or a model.
FAST = [
    "api/test_contract_formats.py",
    "api/test_contract_sampling.py",
    "api/test_contract_text.py",
    "api/test_responses.py",
    "api/test_routes.py",
    "api/test_tools.py",
    "fleet/test_usage.py",
    "unit/test_alignment.py",
    "unit/test_cleaner.py",
    "unit/test_flight.py",
    "unit/test_framing.py",
    "unit/test_grammar_json.py",
    "unit/test_parsing.py",
    "unit/test_routing.py",
    "unit/test_settings.py",
    "unit/test_shape.py",
    "unit/test_stored_format.py",
    "unit/test_templates.py",
    "unit/test_tooling.py",
    "unit/test_transport.py",
]
NOT_FAST = [
    "unit/test_alignment.py::test_every_whole_character_comes_once_however_the_records_fall",
    "unit/test_parsing.py::test_any_split_of_a_turn_gives_back_what_was_written",
    "unit/test_parsing.py::test_garbage_leaks_no_marker_and_passes_no_broken_call",
]

# The groups of tests that take longest. They start first, so that the workers end together.
LONGEST = ["xllamacpp", "llama-server", "image", "real/*", "deploy/*", "fleet/*"]

LEFT_OUT = {
    "fast": "Left out: Redis, the real model, recordings, most of the fleet and of the API, and all"
    " but one engine for each case. scripts/test runs every area, and --all runs everything.",
    "default": "Left out: tests that need big programs or the reference environment, the slowest"
    " tests, and most pairs of a case and an engine. scripts/test --all runs everything, and"
    " scripts/test PATH all of one file or folder.",
}


def is_named(test, names):
    return any(fnmatchcase(test, name) or test.startswith(f"{name}::") for name in names)


def has_file(tier, file):
    """Asked before a file is imported, since collecting them all takes seconds."""
    if tier == "fast":
        return is_named(file, _files(FAST))
    return tier == "all" or not is_named(file, NEEDS_MORE + SLOW) or is_named(file, _files(KEPT))


def select(tier, items):
    """The tests of a tier, in their order."""
    by_test = {}
    for item in items:
        by_test.setdefault(_test_of(item), []).append(item)
    chosen = set()
    for test, cases in by_test.items():
        if _has_test(tier, test):
            on_every_engine = tier == "default" and is_named(test, ENGINE_MATTERS)
            kept = _covering(cases, on_every_engine)
            chosen.update(islice(kept, 1) if is_named(test, ONE_CASE) else kept)
    return [item for item in items if item in chosen]


def group_of(item):
    """Tests of one group share a gateway, an engine or an image, so one worker runs them all."""
    given = _parameters(item)
    if "llamacpp_build" in given:
        return given["llamacpp_build"]
    if "image" in item.fixturenames:
        return "image"
    file = _test_of(item).partition("::")[0]
    return f"live/{given.get('running')}" if file.startswith("live/") else file


def in_order_of_starting(items):
    # The gateway of `engines` checks its backends until the run ends, so it starts late.
    late = {group_of(item) for item in items if "engines" in item.fixturenames}

    def place(item):
        group = group_of(item)
        places = (index for index, name in enumerate(LONGEST) if fnmatchcase(group, name))
        return next(places, len(LONGEST) + (group in late))

    return sorted(items, key=place)


def _has_test(tier, test):
    if tier == "fast" and (is_named(test, NOT_FAST) or not is_named(test, FAST)):
        return False
    return is_named(test, KEPT) or not is_named(test, NEEDS_MORE + SLOW)


def _covering(items, on_every_engine):
    """Each case of a test on one engine. `on_every_engine` adds each engine, streamed and not."""
    seen = set()
    # A fixed shuffle, so that the cases spread over the engines in the same way in every run.
    for item in sorted(items, key=lambda item: crc32(item.nodeid.encode())):
        case = _parameters(item)
        engine = next((case.pop(name) for name in ENGINE_PARAMETERS if name in case), None)
        covers = {tuple(map(id, case.values()))}  # by identity, as many values have no hash
        if on_every_engine:
            covers.add((engine, case.get("stream")))
        if not (covers <= seen and _is_of_the_matrix(item, engine)):
            seen |= covers
            yield item


def _is_of_the_matrix(item, engine):
    """Elsewhere such a parameter stands for a version, a recording or a grammar's compiler."""
    return item.nodeid.startswith(("tests/api/", "tests/fleet/")) and engine in list(ENGINES)


def _files(names):
    return [name.partition("::")[0] for name in names]


def _parameters(item):
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def _test_of(item):
    return item.nodeid.removeprefix("tests/").partition("[")[0]
