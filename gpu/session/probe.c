/* Reads known bytes through a route before it is trusted. */
#include "gpu/session/probe.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/cuda/gpu.h"
#include "gpu/error.h"
#include "gpu/host/segment.h"
#include "gpu/session/remote.h"
#include "gpu/view/state.h"

#define PROBE_TIMEOUT_MS 3000U

/* A file whose block i is member i's label: stripes of one block, from the members' very start. */
struct labels {
	struct lease lease;
	uint32_t crcs[PROTO_MAX_MEMBERS];
};

static int labels_init(struct labels *labels, struct session *session)
{
	struct lease *lease = &labels->lease;

	lease_init(lease, session, (uint64_t)session->hello.nmembers * GNV_BLOCK_BYTES);
	lease->map.stripe_shift = 0;
	lease->map.member_first_block = 0;
	lease->map.crcs = labels->crcs;
	lease->ncrcs = session->hello.nmembers;
	return remote_label_crcs(session, labels->crcs);
}

/* Growth and a new name rewrite the labels, so wrong bytes prove nothing if they have changed. */
static bool is_worth_repeating(int err, struct labels *labels, struct session *session)
{
	size_t len_bytes = session->hello.nmembers * sizeof(*labels->crcs);
	uint32_t before[PROTO_MAX_MEMBERS];

	memcpy(before, labels->crcs, len_bytes);
	return err == -EIO && !remote_label_crcs(session, labels->crcs) &&
	       memcmp(before, labels->crcs, len_bytes) != 0;
}

static uint32_t timeout_ms(const struct session *session)
{
	return MIN(session->settings.timeout_ms, PROBE_TIMEOUT_MS);
}

static int verdict(int err, const char *what, const char *fix)
{
	if (err != -EIO && err != -ETIMEDOUT)
		return err;
	return fail(-ENOTSUP, "a test read %s %s; %s", what,
		    err == -EIO ? "gave the wrong bytes" : "was never answered", fix);
}

static int read_labels(struct session *session, void *buf, const struct target *target)
{
	struct labels labels;
	const struct host_terms terms = { session, timeout_ms(session), HOST_DEPTH,
					  .target = target };
	int err = labels_init(&labels, session);

	if (err)
		return err;
	do {
		struct host_segment segment = { .lease = &labels.lease,
						.buf = buf,
						.len_bytes = labels.lease.map.size_bytes,
						.result = HOST_PENDING };

		host_read(&terms, &segment, 1);
		err = segments_error(&segment, 1);
	} while (is_worth_repeating(err, &labels, session));
	return err;
}

int probe_host(struct session *session)
{
	void *buf = malloc((size_t)session->hello.nmembers * GNV_BLOCK_BYTES);
	int err = buf ? read_labels(session, buf, &(struct target){ 0 })
		      : fail_errno(-ENOMEM, "cannot probe the SSD");

	free(buf);
	return verdict(err,
		       session->path == PATH_DIRECT ? "by the SSD's doorbells" : "by the relay",
		       "run `gpunvme doctor`");
}

int probe_peer_dma(struct gpu *gpu)
{
	struct session *session = gpu->session;
	struct memory memory = { 0 };
	int err = memory_device_create(&memory, (size_t)session->hello.nmembers * GNV_BLOCK_BYTES,
				       true);

	if (!err)
		err = gpu_zero(gpu, memory.ptr, memory.len_bytes);
	if (!err)
		err = memory_device_map(&memory, session);
	if (!err) {
		struct target target = {
			.context = memory.device.context,
			.gpu = gpu,
			.region = { (uintptr_t)memory.ptr, memory.len_bytes, memory.iova },
			.room_bytes = memory.len_bytes,
		};

		err = verdict(read_labels(session, memory.ptr, &target), "into GPU memory",
			      "check ACS and the PCIe topology with `gpunvme doctor`");
	}
	memory_destroy(&memory);
	return err;
}

/* Fails only if CUDA does. `outcome` is the kernel's own result. */
static int run_probe_kernel(const struct view_plan *plan, struct gpu_scratch *scratch, int *outcome)
{
	struct channel *channel = plan->channel;
	struct gpu *gpu = channel->gpu;
	void *file = view_state_part(plan, scratch->memory.ptr, VIEW_FILES);
	void *args[] = { &file };
	struct gnv_view_state state;
	int err = CUDA(cuLaunchKernel, gpu->probe_kernel, 1, 1, 1, channel->session->hello.nmembers,
		       1, 1, 0, gpu->stream, args, NULL);

	if (!err)
		err = gpu_download(gpu, &state, scratch->memory.ptr, sizeof(state));
	*outcome = err ? 0 : -(int)state.error;
	return err;
}

int probe_kernel(struct channel *channel)
{
	struct session *session = channel->session;
	struct gpu_scratch *scratch;
	struct labels labels;
	struct view_file file = { .lease = &labels.lease, .end_bytes = UINT64_MAX };
	struct view_plan plan = {
		.channel = channel,
		.files = &file,
		.nfiles = 1,
		.timeout_ms = timeout_ms(session),
	};
	int outcome = 0, err = labels_init(&labels, session);

	err = err ?: view_state_lay_out(&plan)
		      ?: gpu_scratch_take(channel->gpu, view_state_bytes(&plan), &scratch);
	if (err)
		return err;
	session_count_polling(session, 1);
	do
		err = view_state_upload(&plan, scratch->address)
			      ?: run_probe_kernel(&plan, scratch, &outcome);
	while (!err && is_worth_repeating(outcome, &labels, session));
	session_count_polling(session, -1);
	gpu_scratch_put(channel->gpu, scratch);
	return err
		       ?: verdict(outcome, "by a kernel",
				  channel->shape.rings_ssd
					  ? "boot with iommu=pt, or the GPU's stores to the doorbells are dropped"
					  : "run `gpunvme doctor`");
}
