/* The `local` path. A lease is the file at a certain size, and pins and reserves nothing.
 *
 * The controller is made in the annex, so that its threads can use the descriptors there. */
#include "gpu/session/local.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/util.h"
#include "driver/block/file.h"
#include "driver/proto/signals.h"
#include "driver/soft/controller.h"
#include "gpu/annex.h"
#include "gpu/error.h"
#include "gpu/session/lease.h"
#include "gpu/session/pulse.h"

struct local {
	struct session session;
	struct soft_controller *ctl;
	struct pulse pulse;
};

struct local_lease {
	struct lease lease;
	struct proto_lease_state state; /* it never goes stale */
	struct soft_namespace ns;
	struct block_dev dev;
	struct block_dev page_parts; /* see locate() */
};

static struct soft_controller *controller(struct session *session)
{
	return container_of(session, struct local, session)->ctl;
}

static struct pulse *pulse_of(struct session *session)
{
	return &container_of(session, struct local, session)->pulse;
}

static int map(struct session *session, uintptr_t address, size_t len_bytes, int fd, bool is_device,
	       uint64_t *iova)
{
	(void)session, (void)len_bytes, (void)fd, (void)is_device;
	*iova = address;
	return 0;
}

static void unmap(struct session *session, uint64_t iova)
{
	(void)session, (void)iova;
}

static int queue_create(struct session *session, const struct proto_queue_spec *spec,
			struct proto_queue *queue)
{
	struct soft_queue_spec soft = { spec->sq_iova, spec->cq_iova, spec->signals_iova,
					spec->depth };
	int id = soft_queue_create(controller(session), &soft);

	if (id < 0)
		return fail_errno(id, "cannot make a queue");
	queue->id = (uint32_t)id;
	pulse_set_word(pulse_of(session), queue->id,
		       &((struct signals *)(uintptr_t)spec->signals_iova)->pulse);
	return 0;
}

static void queue_stop(struct session *session, uint32_t id)
{
	soft_queue_stop(controller(session), id);
}

static void queue_delete(struct session *session, uint32_t id)
{
	pulse_set_word(pulse_of(session), id, NULL);
	soft_queue_delete(controller(session), id);
}

static int start_polling(void *ctl)
{
	soft_set_polling(ctl, true);
	return 0;
}

static void set_polling(struct session *session, bool polling)
{
	pulse_set_beating(pulse_of(session), polling);
	if (polling) /* which wakes it by a descriptor */
		annex_call(start_polling, controller(session));
	else
		soft_set_polling(controller(session), false);
}

/* A store beside it in the same page would undo a write by O_DIRECT. So where a page has several
 * blocks, a write to only some of them goes through the kernel's cache. */
static void locate(struct soft_namespace *ns, struct soft_run *run)
{
	struct local_lease *local = container_of(ns, struct local_lease, ns);
	uint64_t page_blocks = (uint64_t)getpagesize() / BLOCK_BYTES;
	uint64_t skipped = run->block % page_blocks;

	run->dev = &local->dev;
	run->off_bytes = run->block * BLOCK_BYTES;
	if (!ns->for_writes)
		return;
	if (skipped || run->nblocks < page_blocks) {
		run->dev = &local->page_parts;
		run->nblocks = MIN(run->nblocks, page_blocks - skipped);
	} else {
		run->nblocks = round_down(run->nblocks, page_blocks);
	}
}

/* ext4 fails a read by O_DIRECT that meets a block which a store through a mapping has only just
 * reserved. A real fault shows through the kernel's cache as well, once its clean pages are gone.
 */
static void reread(struct block_req *req)
{
	int fd = source_reopen(req->dev->fd, O_RDONLY | O_NONBLOCK);
	ssize_t count;

	if (fd < 0)
		return;
	posix_fadvise(fd, (off_t)req->off_bytes, (off_t)req->len_bytes, POSIX_FADV_DONTNEED);
	req->moved_bytes = 0;
	do {
		count = pread(fd, (char *)req->buf + req->moved_bytes,
			      req->len_bytes - req->moved_bytes,
			      (off_t)(req->off_bytes + req->moved_bytes));
		req->moved_bytes += (uint64_t)MAX(count, 0);
	} while (count > 0 && req->moved_bytes < req->len_bytes);
	if (count >= 0)
		req->result = count ? 0 : -ENODATA;
	close(fd);
}

static int go_direct(int fd, void *arg)
{
	struct block_dev dev = { .fd = fd, .mem_align = BLOCK_BYTES };
	struct source *source = arg;

	if (!source->shared_flags)
		block_file_go_direct(&dev);
	source->mem_align = dev.mem_align;
	source->direct = fcntl(fd, F_GETFL) & O_DIRECT;
	return 0;
}

bool local_go_direct(struct source *source)
{
	source_run(source, go_direct, source);
	return source->direct;
}

/* `span` is NULL for a read lease. */
static int add_lease(struct session *session, const struct source *source, uint64_t size_bytes,
		     const struct gnv_span *span, struct lease **out)
{
	int nsid, fd = source_annexed_fd(source);
	int buffered_fd = fd;
	struct local_lease *local;

	if (fd >= 0 && span && getpagesize() > (int)BLOCK_BYTES)
		buffered_fd = source_annexed_buffered_fd(source);
	if (buffered_fd < 0 && fd >= 0 &&
	    !((span->off_bytes | span->end_bytes) % (uint64_t)getpagesize()))
		buffered_fd = fd; /* whole pages can do without */
	if (buffered_fd < 0)
		return buffered_fd;
	local = malloc(sizeof(*local));
	if (!local)
		return fail_errno(-ENOMEM, "cannot take a lease");
	lease_init(&local->lease, session, size_bytes);
	local->state = (struct proto_lease_state){ .nusers = 1 };
	local->lease.state = &local->state;
	local->lease.map.dma_align = MAX(source->mem_align, sizeof(uint32_t));
	local->ns = (struct soft_namespace){ .size_bytes = size_bytes,
					     .locate = locate,
					     .reread = reread };
	local->dev = (struct block_dev){
		.fd = fd,
		.mem_align = source->mem_align,
		.writable = true,
		.is_file = true,
		.buffered = !source->direct,
	};
	if (span) {
		local->page_parts = local->dev;
		local->page_parts.fd = buffered_fd;
		local->page_parts.buffered = true;
		lease_set_span(&local->lease, span->off_bytes, span->end_bytes - span->off_bytes);
		soft_namespace_for_writes(&local->ns, &local->lease.span);
	}
	nsid = soft_attach(controller(session), &local->ns);
	if (nsid < 0) {
		free(local);
		return fail(nsid, "a process may hold %u files and views; release some",
			    SOFT_MAX_NSID);
	}
	local->lease.nsid = (uint32_t)nsid;
	*out = &local->lease;
	return 0;
}

static int catch_up(struct session *session, const struct source *source, uint64_t *size_bytes)
{
	struct stat st;
	int err = source_stat(source, &st);

	(void)session;
	*size_bytes = err ? 0 : (uint64_t)st.st_size;
	return err ? fail_errno(err, "fstat") : 0;
}

static int take_one(struct session *session, enum lease_kind kind, struct lease_want *want)
{
	struct gnv_span span = gnv_span_of(want->off_bytes, want->len_bytes);
	uint64_t size_bytes;

	if (kind == LEASE_WRITE)
		return add_lease(session, want->source, span.end_bytes, &span, &want->lease);
	return catch_up(session, want->source, &size_bytes)
		       ?: add_lease(session, want->source, size_bytes, NULL, &want->lease);
}

static void take(struct session *session, enum lease_kind kind, struct lease_want *wants,
		 struct lease_hint *hints, size_t count)
{
	(void)hints;
	for (struct lease_want *want = wants; want < wants + count; want++) {
		bool shares =
			kind != LEASE_WRITE && want > wants && want[-1].source == want->source;

		want->lease = shares ? want[-1].lease : NULL;
		want->err = shares ? want[-1].err : take_one(session, kind, want);
		if (shares && want->lease)
			lease_share(want->lease);
	}
}

static int write_bytes(const struct source *source, const void *data, size_t len_bytes,
		       uint64_t off_bytes)
{
	size_t done = 0;

	return data && len_bytes ? source_pwrite(source, data, len_bytes, off_bytes, &done) : 0;
}

/* A lease's whole blocks are in the file already. */
static int publish_one(const struct lease_write *write)
{
	const struct gnv_span *span;

	if (!write->lease)
		return write_bytes(write->source, write->data, write->len_bytes, write->off_bytes);
	span = &write->lease->span;
	return write_bytes(write->source, write->writes.head, span->head_bytes, span->off_bytes)
		       ?: write_bytes(write->source, write->writes.tail, span->tail_bytes,
				      span->end_bytes - span->tail_bytes);
}

static void publish(struct session *session, struct lease_write *writes, size_t count)
{
	(void)session;
	for (size_t i = 0; i < count; i++)
		writes[i].err = publish_one(&writes[i]);
}

static int ping(struct session *session)
{
	(void)session;
	return 0;
}

static void announce_puts(struct session *session)
{
	(void)session;
}

static void lease_put(struct lease *lease)
{
	soft_detach(controller(lease->session), lease->nsid);
	free(container_of(lease, struct local_lease, lease));
}

static bool is_alive(struct session *session)
{
	(void)session;
	return true;
}

static void abandon(struct session *session)
{
	(void)session;
}

static int create_controller(void *ctl)
{
	return soft_create(SOFT_OWN_PROCESS, ctl);
}

static int destroy_controller(void *ctl)
{
	soft_destroy(ctl);
	return 0;
}

static void close_session(struct session *session)
{
	pulse_stop(pulse_of(session));
	close_if_open(session->wake_fd);
	annex_call(destroy_controller, controller(session));
	free(container_of(session, struct local, session));
}

static int start_controller(struct local *local)
{
	int err = annex_call(create_controller, &local->ctl);

	if (err)
		return err;
	local->session.wake_fd = annex_copy_out(soft_wake_fd(local->ctl));
	err = MIN(local->session.wake_fd, 0) ?: pulse_start(&local->pulse);
	if (err) {
		close_if_open(local->session.wake_fd);
		annex_call(destroy_controller, local->ctl);
	}
	return err;
}

int local_open(const struct settings *settings, struct session **out)
{
	static const struct session_ops ops = {
		.map = map,
		.unmap = unmap,
		.queue_create = queue_create,
		.queue_stop = queue_stop,
		.queue_delete = queue_delete,
		.queue_abandon = queue_stop,
		.set_polling = set_polling,
		.take = take,
		.publish = publish,
		.catch_up = catch_up,
		.lease_put = lease_put,
		.announce_puts = announce_puts,
		.ping = ping,
		.is_alive = is_alive,
		.abandon = abandon,
		.close = close_session,
	};
	struct local *local;
	int err = annex_start();

	if (err)
		return err;
	local = calloc(1, sizeof(*local));
	err = local ? start_controller(local) : -ENOMEM;
	if (err) {
		free(local);
		return fail_errno(err, "cannot start the software controller");
	}
	*out = &local->session;
	session_init(*out, &ops, settings);
	local->session.path = PATH_LOCAL;
	local->session.hello.nmembers = 1;
	local->session.hello.no_uring = !soft_has_uring(local->ctl);
	local->session.members[0] = PROTO_SOFT_MEMBER;
	return 0;
}
