/* Chooses the session and the queues for a view. */
#include "gpu/view/route.h"

#include "gpu/error.h"

static int check_session(const struct session *session, const struct diag *reason)
{
	if (!session_is_stand_in(session))
		return 0;
	return fail(-ENOTCONN,
		    "views and stream writes need the volume's daemon: %s. Then open the file "
		    "again. GPUNVME_PATH=local does without snapshots and atomic writes",
		    reason->text);
}

int view_route_name_file(size_t nfiles, size_t index, int err)
{
	return nfiles > 1 ? fail(err, "file %zu: %s", index, error_diag()->text) : err;
}

int view_route_check(gnv_file *const *files, size_t nfiles, bool promised)
{
	for (size_t i = 0; i < nfiles; i++) {
		int err = promised ? check_session(files[i]->session, &files[i]->reason) : 0;

		if (!err && strcmp(files[i]->session->socket, files[0]->session->socket) != 0)
			err = fail(-EXDEV,
				   "it does not share file 0's volume; make a call for each");
		if (err)
			return view_route_name_file(nfiles, i, err);
	}
	return 0;
}

static int enter_channel(struct view_route *route, const struct gnv_view_options *options)
{
	struct session *session = route->session;
	struct gpu *gpu;
	int err;

	pthread_mutex_lock(&session->gpu_lock);
	err = gpu_get(session, route->context, &gpu);
	if (!err)
		err = gpu_enter_channel(gpu, *options, &route->channel);
	if (!err) {
		route->path = session->path;
		if (session->path == PATH_DIRECT && !route->channel->shape.rings_ssd) {
			route->path = PATH_RELAY;
			route->reason = gpu->reason;
		}
		if (session->hello.is_ssd && !gpu->peer_dma)
			diag_format(&route->reason, "%s; but data is staged in host memory: %s",
				    route->reason.text, gpu->why_no_peer_dma.text);
	}
	pthread_mutex_unlock(&session->gpu_lock);
	return err;
}

/* Where the GPU can have none of the SSDs' queues, it has the daemon's software controller. */
static int step_down(struct view_route *route, const gnv_file *file,
		     const struct gnv_view_options *options)
{
	struct settings settings = file->settings;
	struct source source = file->source;
	struct session *slower;
	struct diag reason;
	int err;

	route->reason = *error_diag();
	settings.best_path = PATH_PROXY;
	source.shared_flags = true;
	err = session_acquire(&source, &settings, &slower, &reason);
	if (err)
		return err;
	session_release(route->session);
	route->session = slower;
	return check_session(slower, &reason) ?: enter_channel(route, options);
}

int view_route_open(struct view_route *route, gnv_file *file,
		    const struct gnv_view_options *options)
{
	int err;

	*route = (struct view_route){ .session = file->session, .reason = file->reason };
	session_hold(route->session);
	err = cuda_current(&route->context);
	if (err)
		return err;
	err = enter_channel(route, options);
	if (err && err != -ETIMEDOUT && route->session->hello.is_ssd)
		err = step_down(route, file, options);
	return err ? err : file_check_path(file, route->path, route->reason.text);
}

void view_route_close(struct view_route *route)
{
	if (route->channel) {
		pthread_mutex_lock(&route->session->gpu_lock);
		gpu_leave_channel(route->channel);
		pthread_mutex_unlock(&route->session->gpu_lock);
	}
	if (route->session)
		session_release(route->session);
	route->channel = NULL;
	route->session = NULL;
}
