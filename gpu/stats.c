/* The calls that give statistics. */
#include "gpu/stats.h"

#include <errno.h>

#include "gpu/error.h"
#include "gpu/file.h"
#include "gpu/session/channel.h"
#include "gpu/session/remote.h"
#include "gpu/sized.h"

void stats_add_queue(gnv_file *file, struct lease *lease, struct channel *channel, uint32_t queue,
		     const struct gnv_counters *counters)
{
	counters_sum(&file->counters, counters);
	counters_sum(lease->counters, counters);
	counters_sum(channel->handles[queue].counters, counters);
}

int stats_export(const struct gnv_counters *counters, struct gnv_stats *out)
{
	struct gnv_stats ours = counters_digest(counters);

	return sized_copy_out(out, &ours, sizeof(ours));
}

int gnv_get_stats(const gnv_file *file, struct gnv_stats *stats)
{
	return file_check(file) ?: stats_export(&file->counters, stats);
}

int gnv_get_volume_stats(gnv_file *file, struct gnv_volume_stats *stats)
{
	struct gnv_volume_stats ours;
	int err = file_attach(file);

	if (err)
		return err;
	if (file->session->path == PATH_LOCAL)
		return fail(-ENOTSUP, "no daemon serves this file: %s", file->reason.text);
	return remote_stats(file->session, &ours) ?: sized_copy_out(stats, &ours, sizeof(ours));
}
