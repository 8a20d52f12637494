/* Acts on what kernels have left in a view's state. */
#include <errno.h>

#include "gpu/error.h"
#include "gpu/file.h"
#include "gpu/stats.h"
#include "gpu/view/state.h"

static const char *const fault_texts[] = {
	[GNV_FAULT_READ] = "a kernel's read met a media error or a wrong checksum",
	[GNV_FAULT_WRITE] = "a kernel's write met a media error",
	[GNV_FAULT_NO_SPACE] = "a kernel's write found the file system full",
	[GNV_FAULT_TIMEOUT] = "a kernel's command timed out: the controller stopped answering",
	[GNV_FAULT_NEGATIVE] = "a kernel read at a negative offset",
	[GNV_FAULT_RAGGED] =
		"a kernel wrote part of a block; each end of a write must be a multiple of 4096, or an end of the view's range",
	[GNV_FAULT_OUTSIDE] =
		"a kernel wrote outside the view's range; offsets count from the start of the file",
	[GNV_FAULT_WRITE_ONLY] = "a kernel read from a write view; take one with gnv_view_get()",
	[GNV_FAULT_READ_ONLY] =
		"a kernel wrote to a read view; take one with gnv_view_get_writable()",
	[GNV_FAULT_NO_FILE] = "a kernel asked for a file past the view's last",
	[GNV_FAULT_NO_ROW] = "a kernel used an index outside its table or array",
	[GNV_FAULT_NO_CIPHER] =
		"the file is encrypted, and a kernel was built with GNV_WITHOUT_CIPHER; build it without that",
	[GNV_FAULT_BEFORE] =
		"a kernel read before the view's range; offsets count from the start of the file",
};

static int fail_by_reset(void)
{
	return fail(-ETIMEDOUT, "the SSD was reset under a kernel's commands; take a new view");
}

/* A reset may lose what the SSD had only cached, so it also fails writes that had completed. */
static int describe(const struct view_plan *plan, const struct gnv_view_state *state)
{
	uint32_t fault = state->fault;

	if (state->abi.refused)
		return fail(
			-EPROTO,
			"a kernel was built for device ABI %u, and libgpunvme " GNV_VERSION_STRING
			" has ABI %u; rebuild the program with this library's headers",
			state->abi.refused, GNV_ABI);
	if (channel_was_reset(plan->channel) &&
	    (fault == GNV_FAULT_TIMEOUT || (plan->writable && !fault)))
		return fail_by_reset();
	if (!fault)
		return 0;
	if (fault >= ARRAY_SIZE(fault_texts) || !state->error || state->error > INT16_MAX)
		return fail(-EIO, "a kernel overwrote the view's state");
	return fail(-(int)state->error, "%s", fault_texts[fault]);
}

void view_results_sum(const struct view_plan *plan, const void *image, struct gnv_counters *sum)
{
	const struct gnv_port *ports = view_state_part(plan, image, VIEW_PORTS);

	for (uint32_t i = 0; i < view_count_ports(plan); i++)
		counters_sum(sum, &ports[i].counters);
	counters_add(sum, GNV_RESETS, channel_was_reset(plan->channel));
}

int view_results_settle(const struct view_plan *plan, const void *image, gnv_file *file)
{
	const struct gnv_port *ports = view_state_part(plan, image, VIEW_PORTS);
	const struct gnv_view_state *state = image;

	if (state->timed_out) /* commands may still be out, to the leases' blocks and the buffers */
		channel_stop(plan->channel);
	for (uint32_t i = 0; i < view_count_ports(plan); i++) {
		struct gnv_counters counters = ports[i].counters;

		counters.count[GNV_RESETS] += !i && channel_was_reset(plan->channel);
		stats_add_queue(file, plan->files->lease, plan->channel, view_port_queue(plan, i),
				&counters);
	}
	return describe(plan, state);
}

enum view_use view_results_use(const struct view_plan *plan, const void *image)
{
	const uint32_t *written = view_state_part(plan, image, VIEW_WRITTEN);
	const struct gnv_span *span = &plan->files->lease->span;
	const struct gnv_writes *noted = view_state_part(plan, image, VIEW_WRITES);
	const struct gnv_view_state *state = image;
	uint64_t nwritten = 0;

	if (!state->used)
		return VIEW_UNUSED;
	if (!plan->writable || (span->head_bytes && !noted->edges_written[GNV_EDGE_HEAD]) ||
	    (span->tail_bytes && !noted->edges_written[GNV_EDGE_TAIL]))
		return VIEW_USED;
	for (uint64_t i = 0; i < div_round_up(span->nblocks, 32); i++)
		nwritten += gnv_popcount(written[i]);
	return nwritten == span->nblocks ? VIEW_FILLED : VIEW_USED;
}

struct lease_writes view_results_writes(const struct view_plan *plan, const void *image,
					const struct view_file *file)
{
	const struct gnv_writes *all = view_state_part(plan, image, VIEW_WRITES);
	const uint32_t *has_edge = all[file->before.nfiles].edges_written;
	const uint32_t *written = view_state_part(plan, image, VIEW_WRITTEN);
	const uint8_t *edges = view_state_part(plan, image, VIEW_EDGES);

	edges += file->before.nragged * VIEW_EDGES_BYTES;
	return (struct lease_writes){
		.written = written + file->before.nwords,
		.crcs = plan->channel->session->hello.is_ssd ? view_state_crcs(plan, image, file)
							     : NULL,
		.head = has_edge[GNV_EDGE_HEAD] ? edges : NULL,
		.tail = has_edge[GNV_EDGE_TAIL] ? edges + GNV_BLOCK_BYTES : NULL,
	};
}

/* The daemon may know of a reset before it has told us. */
int view_results_explain(int err)
{
	return err == -ECONNRESET ? fail_by_reset() : err;
}
