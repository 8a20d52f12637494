"""Copies the headers, with faults that the variable GNV_TEST_MUTANT switches on, one at a time.

usage: mutants.py INCLUDE COPY"""

import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple


class Mutant(NamedTuple):
    header: str
    old: str
    new: str  # ON stands for whether the fault is switched on
    caught_by: str


MUTANTS = {
    "no_doorbell_recheck": Mutant(
        "queue.h",
        "while (gnv_sq_has_ready(q) &&",
        "while (!(ON && nrung) && gnv_sq_has_ready(q) &&",
        "a_ticket_has_been_rung_for_when_its_kernel_ends",
    ),
    "no_async_limit": Mutant(
        "queue.h",
        "gnv_slots_reserve(q, room, 1) : 0;",
        "gnv_slots_reserve(q, room, 1) : 0;\n\tif (ON) gnv_atomic_add(&q->async_room, got);",
        "every_thread_may_hold_tickets_on_a_short_queue",
    ),
    "a_round_holds_one_queue_while_it_waits_for_another": Mutant(
        "grant.h",
        "if (gnv_group_ballot(leaders,",
        "if (gnv_group_ballot(ON ? 1U << gnv_lane() : leaders,",
        "warps_that_want_several_queues_do_not_deadlock",
    ),
    "a_line_watches_only_its_own_queue": Mutant(
        "grant.h",
        "view->ports, view->nports,",
        "ON ? port : view->ports, ON ? 1 : view->nports,",
        "a_slow_member_does_not_time_out_those_in_line_for_another",
    ),
    "a_lane_with_no_buffer_keeps_its_slot": Mutant(
        "grant.h",
        "gnv_slots_announce(round->port->queue, 1);",
        "gnv_slots_announce(round->port->queue, !ON);",
        "long_reads_wait_for_a_buffer",
    ),
    "no_async_buffer_limit": Mutant(
        "queue.h",
        "if (!gnv_count_take(&q->async_buffers, 1, 1))",
        "if (ON ? (gnv_atomic_add(&q->async_buffers, ~0U), false)"
        " : !gnv_count_take(&q->async_buffers, 1, 1))",
        "tickets_leave_buffers_for_reads_that_wait",
    ),
    "an_earlier_command_counts_as_a_flush": Mutant(
        "queue.h",
        "(int32_t)(head + ahead - position) > 0",
        "(int32_t)(head + ahead - position) > -ON",
        "a_round_waits_for_a_flush_where_one_is_needed_and_shares_it",
    ),
    "a_slot_is_freed_with_its_flush_out": Mutant(
        "fetch.h",
        "bool flushes = command &",
        "bool flushes = !ON && command &",
        "a_flush_is_sent_on_a_busy_queue_and_keeps_its_slot",
    ),
    "no_block_lock": Mutant(
        "write.h",
        "gnv_atomic_or(word, want) & want;",
        "ON ? 0 : gnv_atomic_or(word, want) & want;",
        "racing_writes_leave_each_block_with_its_own_checksum",
    ),
    "no_second_look_under_the_sets_lock": Mutant(
        "cache.h",
        "if (gnv_set_find(set, block + 1) == GNV_NONE)",
        "if (ON || gnv_set_find(set, block + 1) == GNV_NONE)",
        "warps_that_miss_together_fetch_once",
    ),
    "a_failed_fetch_is_cached": Mutant(
        "read.h",
        "own_line, !fault);",
        "own_line, ON || !fault);",
        "a_warp_finds_a_flipped_bit_anywhere_and_caches_nothing_of_it",
    ),
}


def main(include: str, copy: str) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(include, copy)
    for name, mutant in MUTANTS.items():
        header = Path(copy, "gpunvme", mutant.header)
        text = header.read_text()
        if text.count(mutant.old) != 1:
            sys.exit(f"mutants.py: {name}: {mutant.header} must have `{mutant.old}` exactly once")
        is_on = f'!strcmp(getenv("GNV_TEST_MUTANT"), "{name}")'
        new = re.sub(r"\bON\b", f"[] {{ static bool on = {is_on}; return on; }}()", mutant.new)
        header.write_text(text.replace(mutant.old, new))


if __name__ == "__main__":
    main(*sys.argv[1:])
