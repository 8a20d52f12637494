/* Taking views. */
#include "gpu/view/view.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "gpu/cuda/keys.h"
#include "gpu/error.h"
#include "gpu/session/leases.h"
#include "gpu/sized.h"

#define MAX_QUEUES 16U
#define MAX_FILES PROTO_MAX_LEASES
#define SET_BYTES ((uint64_t)GNV_CACHE_WAYS * GNV_BLOCK_BYTES)
#define MAX_SETS (INT32_MAX / GNV_CACHE_WAYS)

/* What a caller asks for. */
struct wish {
	gnv_file *const *files;
	size_t nfiles;
	bool writable;
	off_t off_bytes; /* the range, of each file */
	size_t len_bytes;
	struct gnv_view_options options;
	bool lasts; /* see view_renew() */
};

static int read_options(struct wish *wish, const struct gnv_view_options *given)
{
	struct gnv_view_options *options = &wish->options;
	uint32_t depth;
	int err = sized_copy_in(options, sizeof(*options), given);

	if (err)
		return err;
	depth = options->queue_depth;
	if (options->nqueues > MAX_QUEUES)
		return fail(-EINVAL, "nqueues is %u; the most is %u", options->nqueues, MAX_QUEUES);
	if (depth == 1 || depth > GNV_MAX_DEPTH || depth & (depth - 1))
		return fail(-EINVAL, "queue_depth is %u; use a power of two from 2 to %u", depth,
			    GNV_MAX_DEPTH);
	if (options->cache_bytes && wish->writable)
		return fail(-EINVAL, "a write view has no cache; leave cache_bytes 0");
	if (options->cache_bytes && options->cache_bytes < SET_BYTES)
		return fail(-EINVAL, "cache_bytes is %" PRIu64 "; the least is %" PRIu64,
			    options->cache_bytes, SET_BYTES);
	options->timeout_ms = options->timeout_ms ?: wish->files[0]->settings.timeout_ms;
	return 0;
}

static int check_files(const struct wish *wish)
{
	if (!wish->files || !wish->nfiles)
		return fail(-EINVAL, "a view needs at least one file");
	if (wish->nfiles > MAX_FILES)
		return fail(-EMFILE, "a view may have %u files, not %zu", MAX_FILES, wish->nfiles);
	if (wish->off_bytes < 0)
		return fail(-EINVAL, "the offset is negative");
	for (size_t i = 0; i < wish->nfiles; i++) {
		int err = wish->writable ? file_attach_writable(wish->files[i], wish->off_bytes,
								wish->len_bytes)
					 : file_attach_readable(wish->files[i]);

		if (err)
			return view_route_name_file(wish->nfiles, i, err);
	}
	return view_route_check(wish->files, wish->nfiles, true);
}

static int take_leases(struct gnv_view_owner *owner, const struct wish *wish,
		       struct lease_want *wants)
{
	uint64_t off_bytes = (uint64_t)wish->off_bytes;
	uint64_t len_bytes = MIN(wish->len_bytes, (uint64_t)INT64_MAX - off_bytes);
	struct view_route *route = &owner->route;
	int err = 0;

	for (size_t i = 0; i < wish->nfiles; i++) {
		err = file_check_path(wish->files[i], route->path, route->reason.text);
		if (err)
			return view_route_name_file(wish->nfiles, i, err);
		wants[i] = (struct lease_want){
			.source = &wish->files[i]->source,
			.off_bytes = off_bytes,
			.len_bytes = len_bytes,
		};
	}
	if (wish->writable && !len_bytes) {
		wants->lease = &owner->nothing;
		lease_init(wants->lease, route->session, off_bytes);
		lease_set_span(wants->lease, off_bytes, 0);
	} else {
		leases_take(route->session, wish->writable ? LEASE_WRITE : LEASE_SNAPSHOT, wants,
			    wish->nfiles);
	}
	for (size_t i = 0; i < wish->nfiles; i++) {
		owner->leases[i] = wants[i].lease;
		owner->plan.files[i] = (struct view_file){
			.lease = wants[i].lease,
			.off_bytes = off_bytes,
			.end_bytes = off_bytes + len_bytes,
			.key = (uint32_t)i,
		};
		if (wants[i].err && !err)
			err = view_route_name_file(wish->nfiles, i, wants[i].err);
	}
	return err;
}

/* No more than would hold every block. */
static uint32_t count_cache_sets(const struct view_plan *plan, uint64_t cache_bytes)
{
	uint64_t nsets = MIN(cache_bytes / SET_BYTES, MAX_SETS);

	return (uint32_t)MIN(nsets, div_round_up(view_state_count_blocks(plan), GNV_CACHE_WAYS));
}

/* Memory that a lasting view outgrows stays with it, so it grows by half. */
static int make_room(struct gnv_view_owner *owner, struct gpu_scratch **scratch, size_t len_bytes,
		     int (*take_scratch)(struct gpu *, size_t, struct gpu_scratch **))
{
	struct gpu_scratch *old = *scratch;
	int err;

	if (len_bytes <= (old ? old->memory.len_bytes : 0))
		return 0;
	if (old) {
		SLIST_INSERT_HEAD(&owner->outgrown, old, link);
		len_bytes = MAX(len_bytes, old->memory.len_bytes / 2 * 3);
	}
	pthread_mutex_lock(&owner->route.session->gpu_lock);
	err = take_scratch(owner->route.channel->gpu, len_bytes, scratch);
	pthread_mutex_unlock(&owner->route.session->gpu_lock);
	return err;
}

/* A file's key never changes. */
static int load_keys(struct gnv_view_owner *owner)
{
	int err;

	if (!owner->route.session->hello.sends_keys || owner->keys)
		return 0;
	pthread_mutex_lock(&owner->route.session->gpu_lock);
	err = gpu_keys_load(owner->route.channel->gpu, owner->leases, owner->nfiles, &owner->keys);
	pthread_mutex_unlock(&owner->route.session->gpu_lock);
	return err;
}

static int take_memory(struct gnv_view_owner *owner)
{
	struct view_plan *plan = &owner->plan;
	uint64_t cache_bytes = plan->cache.nsets * SET_BYTES;
	int err = make_room(owner, &owner->cache_lines, cache_bytes, gpu_scratch_take);

	if (err)
		return fail(err, "no room for a cache of %" PRIu64 " bytes: %s", cache_bytes,
			    error_diag()->text);
	err = make_room(owner, &owner->far_tables, view_far_bytes(plan), gpu_pinned_take);
	if (err)
		return fail(err, "no room for the view's tables: %s; take a view of a range",
			    error_diag()->text);
	err = load_keys(owner)
		      ?: make_room(owner, &owner->state, view_state_bytes(plan), gpu_scratch_take);
	plan->cache.lines = cache_bytes ? owner->cache_lines->address : NULL;
	plan->far = owner->far_tables;
	plan->keys = gpu_keys_at(owner->keys);
	return err;
}

/* Gives the view what stays the same if it is renewed. */
static int build(struct gnv_view_owner *owner, const struct wish *wish)
{
	struct view_plan *plan = &owner->plan;
	int err;

	owner->files = calloc(wish->nfiles, sizeof(*owner->files));
	owner->leases = calloc(wish->nfiles, sizeof(*owner->leases));
	plan->files = calloc(wish->nfiles, sizeof(*plan->files));
	if (!owner->files || !owner->leases || !plan->files)
		return fail_errno(-ENOMEM, "cannot make a view");
	for (; owner->nfiles < wish->nfiles; owner->nfiles++) {
		owner->files[owner->nfiles] = wish->files[owner->nfiles];
		owner->files[owner->nfiles]->nrefs++;
	}
	err = view_route_open(&owner->route, wish->files[0], &wish->options);
	if (!err && !wish->lasts)
		err = buffers_collect(owner->route.channel, NULL, SIZE_MAX, &owner->buffers);
	plan->channel = owner->route.channel;
	plan->nfiles = owner->nfiles;
	plan->writable = wish->writable;
	plan->regions = owner->buffers.regions;
	plan->nregions = owner->buffers.count;
	plan->timeout_ms = wish->options.timeout_ms;
	return err;
}

/* Leases the files, and describes them to the GPU. */
static int fill(struct gnv_view_owner *owner, const struct wish *wish, gnv_view *out)
{
	struct lease_want *wants = calloc(wish->nfiles, sizeof(*wants));
	struct view_plan *plan = &owner->plan;
	int err =
		wants ? take_leases(owner, wish, wants) : fail_errno(-ENOMEM, "cannot make a view");

	free(wants);
	if (err)
		return err;
	plan->cache.nsets = count_cache_sets(plan, wish->options.cache_bytes);
	err = view_state_lay_out(plan) ?: take_memory(owner);
	err = err ?: view_state_upload(plan, owner->state->address);
	if (err)
		return err;
	if (!wish->lasts) /* it is never put */
		launch_watch_start(&owner->launches);
	*out = (gnv_view){ MIN(owner->leases[0]->map.size_bytes, plan->files->end_bytes),
			   view_state_part(plan, owner->state->memory.ptr, VIEW_FILES), owner };
	return 0;
}

void view_destroy(struct gnv_view_owner *owner)
{
	struct view_route *route = &owner->route;
	struct gpu_scratch *scratch;

	if (route->channel) {
		pthread_mutex_lock(&route->session->gpu_lock);
		while ((scratch = SLIST_FIRST(&owner->outgrown))) {
			SLIST_REMOVE_HEAD(&owner->outgrown, link);
			gpu_scratch_put(route->channel->gpu, scratch);
		}
		gpu_scratch_put(route->channel->gpu, owner->state);
		gpu_scratch_put(route->channel->gpu, owner->far_tables);
		gpu_scratch_put(route->channel->gpu, owner->cache_lines);
		gpu_keys_drop(route->channel->gpu, owner->keys, owner->nfiles);
		pthread_mutex_unlock(&route->session->gpu_lock);
	}
	buffers_release(&owner->buffers);
	for (size_t i = 0; i < owner->nfiles; i++)
		if (owner->leases[i] != &owner->nothing)
			lease_release(owner->leases[i]);
	view_route_close(route);
	for (size_t i = 0; i < owner->nfiles; i++)
		file_release(owner->files[i]);
	free(owner->plan.files);
	free(owner->leases);
	free(owner->files);
	free(owner);
}

static int take(struct wish *wish, const struct gnv_view_options *options, gnv_view *out)
{
	struct gnv_view_owner *owner;
	int err;

	if (!out)
		return fail(-EINVAL, "no place for the view");
	*out = (gnv_view){ 0 };
	err = check_files(wish) ?: read_options(wish, options);
	if (err)
		return err;
	owner = calloc(1, sizeof(*owner));
	if (!owner)
		return fail_errno(-ENOMEM, "cannot make a view");
	err = build(owner, wish) ?: fill(owner, wish, out);
	if (err)
		view_destroy(owner);
	return err;
}

int view_renew(gnv_file *const *files, size_t nfiles, gnv_view *view)
{
	struct wish wish = {
		.files = files, .nfiles = nfiles, .len_bytes = SIZE_MAX, .lasts = true
	};
	struct gnv_view_owner *owner = view->owner;
	int err;

	if (owner && !channel_is_usable(owner->route.channel)) {
		view_destroy(owner);
		owner = NULL;
	}
	if (!owner)
		return take(&wish, NULL, view);
	*view = (gnv_view){ 0 };
	err = fill(owner, &wish, view);
	if (err)
		view_destroy(owner);
	return err;
}

int gnv_view_get(gnv_file *file, const struct gnv_view_options *options, gnv_view *out)
{
	return gnv_view_get_many(&file, 1, options, out);
}

int gnv_view_get_range(gnv_file *file, off_t off, size_t n, const struct gnv_view_options *options,
		       gnv_view *out)
{
	struct wish wish = { .files = &file, .nfiles = 1, .off_bytes = off, .len_bytes = n };

	return take(&wish, options, out);
}

int gnv_view_get_many(gnv_file *const *files, size_t nfiles, const struct gnv_view_options *options,
		      gnv_view *out)
{
	struct wish wish = { .files = files, .nfiles = nfiles, .len_bytes = SIZE_MAX };

	return take(&wish, options, out);
}

int gnv_view_get_writable(gnv_file *file, off_t off, size_t n,
			  const struct gnv_view_options *options, gnv_view *out)
{
	struct wish wish = {
		.files = &file, .nfiles = 1, .writable = true, .off_bytes = off, .len_bytes = n
	};

	return take(&wish, options, out);
}

int view_check(gnv_view view)
{
	if (!view.owner || view.owner->route.session->generation != session_generation())
		return fail(-EINVAL, "not a view that this process has taken");
	return 0;
}

int view_enter(const struct gnv_view_owner *owner)
{
	if (!memory_is_intact(&owner->state->memory))
		return fail(-EIO, "the view's CUDA context has failed or been reset");
	return cuda_enter(owner->route.context);
}

const char *gnv_view_path_name(gnv_view view)
{
	return view.owner ? path_name(view.owner->route.path) : "none";
}

const char *gnv_view_path_reason(gnv_view view)
{
	return view.owner ? view.owner->route.reason.text : "the view was not taken";
}
