/* On a volume the daemon marks a lease before it acknowledges a change. On `local` there is only
 * the file's time of change to go by. */
#include "gpu/table/watch.h"

#include <stdlib.h>

#include "common/util.h"
#include "gpu/session/leases.h"

/* Two changes within a tick of the file system's clock may leave the same time. So a time proves
 * nothing until it is this old. The second is for those that count in seconds. */
#define TICK_NS (20 * NS_PER_MS)
#define COARSE_TICK_NS (2 * NS_PER_S)

struct watched {
	struct lease *lease;
	struct timespec ctime;
	bool settled;
};

int watch_init(struct watch *watch, gnv_file *const *files, size_t nfiles)
{
	*watch = (struct watch){ .files = files, .lock = PTHREAD_MUTEX_INITIALIZER };
	watch->each = calloc(nfiles, sizeof(*watch->each));
	if (!watch->each)
		return fail_errno(-ENOMEM, "cannot make a table");
	watch->nfiles = nfiles;
	return 0;
}

static int look_at_time(struct watched *watched, const gnv_file *file, bool *changed)
{
	struct timespec now;
	struct stat st;
	double age_ns;
	int err;

	clock_gettime(CLOCK_REALTIME, &now);
	err = source_stat(&file->source, &st);
	if (err)
		return fail_errno(err, "fstat");
	*changed |= !watched->settled || st.st_ctim.tv_sec != watched->ctime.tv_sec ||
		    st.st_ctim.tv_nsec != watched->ctime.tv_nsec;
	age_ns = difftime(now.tv_sec, st.st_ctim.tv_sec) * NS_PER_S +
		 (double)(now.tv_nsec - st.st_ctim.tv_nsec);
	watched->ctime = st.st_ctim;
	watched->settled = age_ns > (double)(st.st_ctim.tv_nsec ? TICK_NS : COARSE_TICK_NS);
	return 0;
}

static int look_at_lease(struct watched *watched, const gnv_file *file, bool *changed)
{
	struct lease_want want = { .source = &file->source, .len_bytes = UINT64_MAX };
	int err;

	if (watched->lease && lease_is_current(watched->lease, &file->source))
		return 0;
	*changed = true;
	lease_release(watched->lease);
	err = leases_take(file->session, LEASE_WATCH, &want, 1);
	watched->lease = err ? NULL : want.lease;
	return err;
}

static int look_at(struct watch *watch, size_t index, bool *changed)
{
	gnv_file *file = watch->files[index];
	int err = file_attach(file);

	if (err)
		return err;
	if (file->session->path == PATH_LOCAL)
		return look_at_time(&watch->each[index], file, changed);
	/* A dead daemon marks nothing, and the volume may have a new one by now. */
	if ((!index || file->session != watch->files[index - 1]->session) &&
	    !file->session->ops->is_alive(file->session))
		return fail(-ENOTCONN, "the volume's daemon has ended; open the table again");
	return look_at_lease(&watch->each[index], file, changed);
}

int watch_look(struct watch *watch, uint64_t *epoch)
{
	bool changed = false;
	int err = 0;

	pthread_mutex_lock(&watch->lock);
	for (size_t i = 0; i < watch->nfiles && !err; i++)
		err = look_at(watch, i, &changed);
	watch->epoch += changed;
	*epoch = watch->epoch;
	pthread_mutex_unlock(&watch->lock);
	return err;
}

static int touch(int fd, void *unused)
{
	(void)unused;
	return futimens(fd, NULL) ? -errno : 0;
}

void watch_announce(gnv_file *file)
{
	if (file->session->path == PATH_LOCAL)
		source_run(&file->source, touch, NULL);
}

void watch_forget(struct watch *watch)
{
	pthread_mutex_init(&watch->lock, NULL);
	memset(watch->each, 0, watch->nfiles * sizeof(*watch->each));
}

void watch_destroy(struct watch *watch)
{
	for (size_t i = 0; i < watch->nfiles; i++)
		lease_release(watch->each[i].lease);
	free(watch->each);
}
