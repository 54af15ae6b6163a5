"""Each leak, and each correct loop, gets the verdict on a GPU that it gets on the CPU."""

import json

import pytest
from loops import run_steps, size
from test_inspection import (  # noqa: F401
    test_a_difference_has_what_was_added_and_not_what_was_moved_or_replaced,
    test_a_snapshot_has_every_device_counts_storage_once_and_keeps_nothing_alive,
    test_why_alive_lists_every_holder_shortest_first_but_not_the_callers_name,
)
from test_leak_watch import (  # noqa: F401
    test_batches_born_in_the_for_header_hide_no_leak,
    test_free_graphs_breaks_a_cycle_through_a_context,
    test_garbage_cycles_are_collected_in_time_and_in_silence,
    test_graphs_that_hold_only_their_nodes_are_a_leak,
    test_the_layers_of_one_forward_pass_are_no_leak,
    test_what_is_kept_replaced_bounded_or_being_built_is_no_leak,
)
from test_remedies import (  # noqa: F401
    test_a_leak_is_named_once_and_each_thing_advised_stops_it,
    test_one_tensor_that_keeps_growing_is_a_leak_until_only_a_part_is_kept,
)
from test_verdicts import overwrites_a_full_buffer

import leaks
from gpu import needs_two_gpus, on_gpu
from support import MIB, isolated
from torcharena import LeakError, leak_check


@pytest.fixture
def device():
    return "cuda"


@pytest.mark.parametrize(
    ("step", "passes", "leaked"),
    [(leaks.adds_adapters, 30, [120]), (overwrites_a_full_buffer, 160, [])],
)
@isolated
def test_run_tells_growth_from_growth_that_stopped(step, passes, leaked):
    ran = run_steps(step, passes, "cuda")
    assert [size(group) // MIB for group in ran.of_kind("leak")] == leaked
    assert {group["device"] for group in ran.document["groups"]} == {"cuda:0"}


@needs_two_gpus
def test_a_report_never_adds_devices_together():
    stored = []
    with pytest.raises(LeakError) as caught, leak_check():
        for device, mebibytes in ("cpu", 1), ("cuda:0", 2), ("cuda:1", 4):
            stored.append(on_gpu(mebibytes, device))
    report = caught.value.report
    assert [it.device for it in report.leaks] == ["cuda:1", "cuda:0", "cpu"]
    assert "2.0 MiB in 1 object on cuda:0 and 4.0 MiB in 1 object on cuda:1" in str(report)
    assert "7.0 MiB" not in str(report) + report.to_html()
    assert json.loads(report.to_json())["summary"]["devices"]["cuda:1"]["direct_bytes"] == 4 * MIB
