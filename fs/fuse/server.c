/* Opens and closes what a mount serves from, and divides cache= among its parts. */
#include "fs/fuse/server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/huge.h"
#include "fs/fuse/log.h"

#define MAX_READ_MEMORY_BYTES (128 * MIB)
#define QUIET_MS 50        /* which leaves as long again for the commit itself */
#define FORGET_WAIT_MS 100 /* the kernel lets later requests overtake a FORGET */

static void log_for_core(void *ctx, const char *line)
{
	(void)ctx;
	log_line(LOG_ERR, "%s", line);
}

static size_t read_memory_for(uint64_t cache_bytes)
{
	return round_up(MIN(cache_bytes / 8, MAX_READ_MEMORY_BYTES), 2 * HUGE_PAGE_BYTES);
}

static void stop_reading(struct server *server)
{
	if (server->readahead)
		readahead_destroy(server->readahead);
	if (server->reads)
		reads_destroy(server->reads);
	free(server->read_memory);
}

/* Half of the memory is for reading ahead. */
static int start_reading(struct server *server, size_t memory_bytes)
{
	size_t half_bytes = memory_bytes / 2;
	char *memory = huge_alloc(memory_bytes);

	if (!memory)
		return -ENOMEM;
	server->read_memory = memory;
	server->reads = reads_create(server->fs, memory, half_bytes);
	server->readahead =
		readahead_create(server->fs, server->reads, memory + half_bytes, half_bytes);
	return server->reads && server->readahead ? 0 : -ENOMEM;
}

static bool begin_names(void *ctx)
{
	struct server *server = ctx;

	if (!server_begin_errand(server))
		return false;
	pthread_rwlock_rdlock(&server->naming);
	return true;
}

static void forget_name(void *ctx, uint64_t dir, const char *name)
{
	struct server *server = ctx;

	if (name)
		fuse_lowlevel_notify_inval_entry(server->session, dir, name, strlen(name));
	else
		fuse_lowlevel_notify_inval_inode(server->session, dir, -1, 0);
}

static int end_names(void *ctx)
{
	struct server *server = ctx;

	pthread_rwlock_unlock(&server->naming);
	server_end_errand(server);
	return server_settle_names(server);
}

void server_revoke_names(struct server *server)
{
	clients_revoke_folders(server->clients);
	pthread_rwlock_wrlock(&server->naming);
	pthread_rwlock_unlock(&server->naming);
}

int server_open(struct server *server, const struct fs_devices *devices, const struct fs_key *key,
		const struct options *options, struct diag *diag)
{
	size_t read_bytes = read_memory_for(options->cache_bytes);
	const struct fs_options fs_options = {
		.read_only = options->read_only,
		.no_discard = options->no_discard,
		.start_later = true,
		.back_images = true,
		.cache_bytes = MAX(options->cache_bytes - read_bytes, FS_MIN_CACHE_BYTES),
		.commit_ms = options->commit_ms,
		.quiet_ms = options->commit_given ? 0 : QUIET_MS,
		.forget_wait_ms = FORGET_WAIT_MS,
		.key = key,
		.log = log_for_core,
	};
	static const struct clients_kernel kernel = { begin_names, forget_name, end_names };
	struct clients_config config = { .direct_group = options->direct_group,
					 .no_direct = options->no_direct,
					 .kernel = &kernel,
					 .ctx = server };
	int err;

	*server = (struct server){
		.options = options,
		.sync = options->sync,
		.naming = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.errands_ended = PTHREAD_COND_INITIALIZER,
	};
	err = fs_open(devices->devs, devices->count, &fs_options, &server->fs, diag);
	if (err)
		return err;
	config.fs = server->fs;
	if (start_reading(server, read_bytes) < 0)
		err = diag_set(diag, -ENOMEM, "out of memory; try a smaller cache=");
	else
		err = clients_start(&config, &server->clients, diag);
	if (err) {
		stop_reading(server);
		fs_close(server->fs);
	}
	return err;
}

int server_close(struct server *server)
{
	struct handle *handle, *next;

	for (handle = LIST_FIRST(&server->handles); handle; handle = next) {
		next = LIST_NEXT(handle, link);
		server_close_handle(server, handle);
	}
	clients_stop(server->clients);
	stop_reading(server);
	return fs_close(server->fs);
}

int server_settle(struct server *server, uint64_t ino, int oflags, int err)
{
	return !err && (server->sync || oflags & O_DSYNC) ? fs_fsync(server->fs, ino) : err;
}

int server_settle_names(struct server *server)
{
	return server->sync || server->options->dirsync ? fs_sync(server->fs) : 0;
}

int server_open_sync_flag(struct server *server, uint64_t ino)
{
	const struct handle *handle;
	int flag = 0;

	pthread_mutex_lock(&server->lock);
	if (server->nsync_handles)
		LIST_FOREACH(handle, &server->handles, link)
			flag |= handle->ino == ino ? handle->oflags & O_DSYNC : 0;
	pthread_mutex_unlock(&server->lock);
	return flag;
}

bool server_begin_errand(struct server *server)
{
	bool allowed;

	pthread_mutex_lock(&server->lock);
	allowed = !server->errands_refused;
	server->nerrands += allowed;
	pthread_mutex_unlock(&server->lock);
	return allowed;
}

void server_end_errand(struct server *server)
{
	pthread_mutex_lock(&server->lock);
	if (!--server->nerrands)
		pthread_cond_broadcast(&server->errands_ended);
	pthread_mutex_unlock(&server->lock);
}

void server_finish_errands(struct server *server)
{
	pthread_mutex_lock(&server->lock);
	server->errands_refused = true;
	while (server->nerrands)
		pthread_cond_wait(&server->errands_ended, &server->lock);
	pthread_mutex_unlock(&server->lock);
}

static bool is_writer(const struct handle *handle)
{
	return (handle->oflags & O_ACCMODE) != O_RDONLY;
}

struct handle *server_open_handle(struct server *server, uint64_t ino, int oflags)
{
	struct handle *handle = malloc(sizeof(*handle));

	if (!handle)
		return NULL;
	*handle = (struct handle){ .ino = ino, .oflags = oflags };
	readahead_open(&handle->scan);
	if (is_writer(handle))
		clients_count_writer(server->clients, ino, 1);
	pthread_mutex_lock(&server->lock);
	LIST_INSERT_HEAD(&server->handles, handle, link);
	server->nsync_handles += !!(oflags & O_DSYNC);
	pthread_mutex_unlock(&server->lock);
	return handle;
}

void server_close_handle(struct server *server, struct handle *handle)
{
	pthread_mutex_lock(&server->lock);
	LIST_REMOVE(handle, link);
	server->nsync_handles -= !!(handle->oflags & O_DSYNC);
	pthread_mutex_unlock(&server->lock);
	if (is_writer(handle))
		clients_count_writer(server->clients, handle->ino, -1);
	if (handle->attached)
		clients_detach_file(server->clients, handle->pass);
	readahead_close(server->readahead, &handle->scan);
	free(handle);
}
