/* gnv_scatter(): a caller's list, as one list of the engine's for each volume. */
#include <stdlib.h>

#include "gpu/host/calls.h"
#include "gpu/segments.h"

/* The end of the run of sorted segments that follow each other in one file. */
static size_t run_end(const struct segments *all, size_t first)
{
	const struct gnv_segment *sorted = all->sorted;
	size_t end = first + 1;

	while (end < all->count && sorted[end].file == sorted[first].file &&
	       (uint64_t)sorted[end].off == (uint64_t)sorted[end - 1].off + sorted[end - 1].n)
		end++;
	return end;
}

/* The engine's list. A run is one segment, so that small writes add up to large ones. */
struct plan {
	const struct segments *all;
	struct iovec *iov; /* for each of the caller's segments */
	struct host_segment *segments;
	uint32_t *files; /* the index of each one's */
	size_t count;
	struct host_terms terms;
};

static void add_run(struct plan *plan, size_t first, size_t end)
{
	const struct gnv_segment *sorted = plan->all->sorted;
	struct host_segment *segment = &plan->segments[plan->count];

	*segment = (struct host_segment){ .file = plan->all->list.files[sorted[first].file],
					  .off_bytes = (uint64_t)sorted[first].off,
					  .buf = sorted[first].buf,
					  .iov = end - first > 1 ? plan->iov + first : NULL,
					  .result = HOST_PENDING };
	for (size_t i = first; i < end; i++) {
		plan->iov[i] = (struct iovec){ sorted[i].buf, sorted[i].n };
		segment->len_bytes += sorted[i].n;
	}
	plan->files[plan->count++] = sorted[first].file;
}

/* A file's last segment ends last. */
static void check_ends(const struct segments *all)
{
	for (size_t i = 0; i < all->count; i++) {
		const struct gnv_segment *last = &all->sorted[i];

		if (i + 1 == all->count || last[1].file != last->file)
			all->list.results[last->file] =
				file_attach_writable(all->list.files[last->file], last->off,
						     last->n)
					?: HOST_PENDING;
	}
}

/* Takes every file that is pending and shares the session of `file`. The strictest terms hold. */
static void plan_session(struct plan *plan, const gnv_file *file, uint64_t since_ns)
{
	const struct gnv_scatter_list *list = &plan->all->list;
	struct host_terms *terms = &plan->terms;

	*terms = host_terms_of(file, since_ns, HOST_LIST_DEPTH);
	plan->count = 0;
	for (size_t first = 0, end; first < plan->all->count; first = end) {
		uint32_t index = plan->all->sorted[first].file;

		end = run_end(plan->all, first);
		file = list->files[index];
		if (list->results[index] != HOST_PENDING || file->session != terms->session)
			continue;
		terms->timeout_ms = MAX(terms->timeout_ms, file->settings.timeout_ms);
		terms->order.since_ns |= host_order(file, since_ns).since_ns;
		add_run(plan, first, end);
	}
	terms->order.timeout_ms = terms->timeout_ms;
}

static void move(struct plan *plan)
{
	const struct gnv_scatter_list *list = &plan->all->list;

	if (list->direction == GNV_WRITE)
		host_write_files(&plan->terms, plan->segments, plan->count);
	else
		host_read_files(&plan->terms, plan->segments, plan->count);
	for (size_t i = 0; i < plan->count; i++) {
		ssize_t *result = &list->results[plan->files[i]], moved = plan->segments[i].result;

		if (*result == HOST_PENDING)
			*result = 0;
		if (*result >= 0)
			*result = moved < 0 ? moved : *result + moved;
	}
}

static int move_all(struct plan *plan, uint64_t since_ns)
{
	const struct segments *all = plan->all;
	const struct gnv_scatter_list *list = &all->list;
	int err = 0;

	for (size_t i = 0; i < list->nfiles; i++)
		list->results[i] = 0;
	for (size_t i = 0; i < all->count; i++)
		list->results[all->sorted[i].file] = HOST_PENDING;
	if (list->direction == GNV_WRITE)
		check_ends(all);
	for (size_t i = 0; i < list->nfiles; i++) {
		if (list->results[i] == HOST_PENDING) {
			plan_session(plan, list->files[i], since_ns);
			move(plan);
		}
		err = err ?: (int)MIN(list->results[i], 0);
	}
	return err;
}

int gnv_scatter(const struct gnv_scatter_list *list)
{
	uint64_t since_ns = now_ns();
	struct segments all;
	struct plan plan = { .all = &all };
	int err = segments_check(list, &all);

	if (err)
		return err;
	plan.iov = reallocarray(NULL, all.count + 1, sizeof(*plan.iov));
	plan.segments = reallocarray(NULL, all.count + 1, sizeof(*plan.segments));
	plan.files = reallocarray(NULL, all.count + 1, sizeof(*plan.files));
	err = plan.iov && plan.segments && plan.files ? move_all(&plan, since_ns)
						      : fail_errno(-ENOMEM, "cannot copy the list");
	free(plan.iov);
	free(plan.segments);
	free(plan.files);
	free(all.sorted);
	return err;
}
