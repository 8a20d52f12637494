/* Taking views. */
#include "gpu/view/view.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "gpu/cuda/keys.h"
#include "gpu/error.h"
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
	off_t off_bytes;
	size_t len_bytes;
	struct gnv_view_options options;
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

static int name_file(const struct wish *wish, size_t index, int err)
{
	return wish->nfiles > 1 ? fail(err, "file %zu: %s", index, error_diag()->text) : err;
}

static int check_files(const struct wish *wish)
{
	if (!wish->files || !wish->nfiles)
		return fail(-EINVAL, "a view needs at least one file");
	if (wish->nfiles > MAX_FILES)
		return fail(-EMFILE, "a view may have %u files, not %zu", MAX_FILES, wish->nfiles);
	if (wish->writable)
		return file_attach_writable(wish->files[0], wish->off_bytes, wish->len_bytes)
			       ?: view_route_check(wish->files[0]);
	for (size_t i = 0; i < wish->nfiles; i++) {
		int err = file_attach_readable(wish->files[i]) ?: view_route_check(wish->files[i]);

		if (!err &&
		    strcmp(wish->files[i]->session->socket, wish->files[0]->session->socket) != 0)
			err = fail(-EXDEV,
				   "it does not share file 0's volume; take a view for each");
		if (err)
			return name_file(wish, i, err);
	}
	return 0;
}

static int take_lease(struct gnv_view_owner *owner, const struct wish *wish, size_t index)
{
	struct session *session = owner->route.session;
	const gnv_file *file = wish->files[index];
	struct lease **out = &owner->leases[index];
	int err = file_check_path(file, owner->route.path, owner->route.reason.text);

	if (err)
		return err;
	if (!wish->writable)
		return session->ops->lease_take(session, &file->source, true, out);
	if (wish->len_bytes)
		return session->ops->lease_reserve(session, &file->source,
						   (uint64_t)wish->off_bytes, wish->len_bytes, out);
	*out = &owner->nothing;
	lease_init(*out, session, (uint64_t)wish->off_bytes);
	lease_set_span(*out, (uint64_t)wish->off_bytes, 0);
	return 0;
}

static int take_leases(struct gnv_view_owner *owner, const struct wish *wish)
{
	for (size_t i = 0; i < wish->nfiles; i++) {
		int err = take_lease(owner, wish, i);

		if (err)
			return name_file(wish, i, err);
		owner->plan.nleases++;
	}
	return 0;
}

/* No more than would hold every block. */
static uint32_t count_cache_sets(const struct view_plan *plan, uint64_t cache_bytes)
{
	uint64_t nsets = MIN(cache_bytes / SET_BYTES, MAX_SETS), nblocks = 0;

	for (size_t i = 0; i < plan->nleases && nblocks < nsets * GNV_CACHE_WAYS; i++)
		nblocks += div_round_up(plan->leases[i]->map.size_bytes, GNV_BLOCK_BYTES);
	return (uint32_t)MIN(nsets, div_round_up(nblocks, GNV_CACHE_WAYS));
}

static int upload(struct gnv_view_owner *owner)
{
	struct view_plan *plan = &owner->plan;
	uint64_t cache_bytes = plan->cache.nsets * SET_BYTES;
	int err = 0;

	pthread_mutex_lock(&owner->route.session->gpu_lock);
	if (cache_bytes) {
		err = gpu_scratch_take(plan->channel->gpu, cache_bytes, &owner->cache_lines);
		if (err)
			err = fail(err, "no room for a cache of %" PRIu64 " bytes: %s", cache_bytes,
				   error_diag()->text);
		else
			plan->cache.lines = owner->cache_lines->memory.ptr;
	}
	if (!err && owner->route.session->hello.sends_keys)
		err = gpu_keys_load(plan->channel->gpu, plan->leases, plan->nleases, &owner->keys);
	plan->keys = gpu_keys_at(owner->keys);
	err = err ?: view_state_upload(plan, &owner->state);
	plan->channel->gpu->nviews += owner->state != NULL;
	pthread_mutex_unlock(&owner->route.session->gpu_lock);
	return err;
}

static int build(struct gnv_view_owner *owner, const struct wish *wish)
{
	struct view_plan *plan = &owner->plan;
	int err;

	owner->files = calloc(wish->nfiles, sizeof(*owner->files));
	owner->leases = calloc(wish->nfiles, sizeof(*owner->leases));
	if (!owner->files || !owner->leases)
		return fail_errno(-ENOMEM, "cannot make a view");
	for (; owner->nfiles < wish->nfiles; owner->nfiles++) {
		owner->files[owner->nfiles] = wish->files[owner->nfiles];
		owner->files[owner->nfiles]->nrefs++;
	}
	err = view_route_open(&owner->route, wish->files[0], &wish->options);
	err = err ?: take_leases(owner, wish);
	err = err ?: buffers_collect(owner->route.channel, NULL, SIZE_MAX, &owner->buffers);
	if (err)
		return err;
	plan->channel = owner->route.channel;
	plan->leases = owner->leases;
	plan->writable = wish->writable;
	plan->regions = owner->buffers.regions;
	plan->nregions = owner->buffers.count;
	plan->timeout_ms = wish->options.timeout_ms;
	plan->cache.nsets = count_cache_sets(plan, wish->options.cache_bytes);
	return view_state_prepare(plan) ?: upload(owner);
}

void view_destroy(struct gnv_view_owner *owner)
{
	struct view_route *route = &owner->route;

	if (route->channel) {
		pthread_mutex_lock(&route->session->gpu_lock);
		route->channel->gpu->nviews -= owner->state != NULL;
		gpu_scratch_put(route->channel->gpu, owner->state);
		gpu_scratch_put(route->channel->gpu, owner->cache_lines);
		gpu_keys_drop(route->channel->gpu, owner->keys, owner->plan.nleases);
		pthread_mutex_unlock(&route->session->gpu_lock);
	}
	buffers_release(&owner->buffers);
	for (size_t i = 0; i < owner->plan.nleases; i++)
		if (owner->leases[i] != &owner->nothing)
			lease_release(owner->leases[i]);
	view_route_close(route);
	for (size_t i = 0; i < owner->nfiles; i++)
		file_release(owner->files[i]);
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
	err = build(owner, wish);
	if (err) {
		view_destroy(owner);
		return err;
	}
	launch_watch_start(&owner->launches);
	*out = (gnv_view){ owner->leases[0]->map.size_bytes,
			   view_state_part(&owner->plan, owner->state->memory.ptr, VIEW_FILES),
			   owner };
	return 0;
}

int gnv_view_get(gnv_file *file, const struct gnv_view_options *options, gnv_view *out)
{
	return gnv_view_get_many(&file, 1, options, out);
}

int gnv_view_get_many(gnv_file *const *files, size_t nfiles, const struct gnv_view_options *options,
		      gnv_view *out)
{
	struct wish wish = { .files = files, .nfiles = nfiles };

	return take(&wish, options, out);
}

int gnv_view_get_writable(gnv_file *file, off_t off, size_t n,
			  const struct gnv_view_options *options, gnv_view *out)
{
	struct wish wish = { &file, 1, true, off, n, { 0 } };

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
