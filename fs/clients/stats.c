/* Sums what clients count in their shared memory, and keeps it once they have gone. The counts are
 * the clients' word, and decide nothing. Damage that the daemon's own reads meet is added to the
 * errors; what it meets for a client fails that client's command, and is counted there. */
#include <stdio.h>
#include <string.h>

#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/clients/internal.h"
#include "fs/core/volume/damage.h"

void tally_begin(struct clients *clients, struct tally *tally)
{
	pthread_mutex_lock(&clients->lock);
	tally->serial = ++clients->past.ntallies;
	TAILQ_INSERT_TAIL(tally->ino ? &clients->lease_tallies : &clients->queue_tallies, tally,
			  link);
	pthread_mutex_unlock(&clients->lock);
}

static struct past_file *find_file(const struct past_counts *past, uint64_t ino)
{
	struct table_link *link = table_find(&past->by_ino, ino);

	return link ? container_of(link, struct past_file, link) : NULL;
}

/* A new file takes the place of the one that came first. */
static struct gnv_counters *remember_file(struct past_counts *past, uint64_t ino)
{
	struct past_file *file = find_file(past, ino);

	if (!file) {
		file = &past->files[past->nfiles % PAST_FILES];
		if (past->nfiles++ >= PAST_FILES)
			table_remove(&past->by_ino, &file->link);
		file->counters = (struct gnv_counters){ 0 };
		table_add(&past->by_ino, &file->link, ino);
	}
	return &file->counters;
}

void tally_end(struct clients *clients, struct tally *tally)
{
	struct past_counts *past = &clients->past;

	pthread_mutex_lock(&clients->lock);
	TAILQ_REMOVE(tally->ino ? &clients->lease_tallies : &clients->queue_tallies, tally, link);
	if (!tally->ino) {
		counters_sum(&past->volume, tally->counters);
		if (tally->on_ssd)
			counters_sum(&clients->devices[tally->member], tally->counters);
	} else if (tally->counters->count[GNV_COMMANDS]) {
		counters_sum(remember_file(past, tally->ino), tally->counters);
	}
	*tally->counters = (struct gnv_counters){ 0 };
	pthread_mutex_unlock(&clients->lock);
}

void clients_get_stats(struct clients *clients, struct gnv_volume_stats *stats)
{
	const struct lease_layout *layout = lease_layout(clients->config.fs);
	const struct connection *conn;

	*stats = (struct gnv_volume_stats){
		.size = sizeof(*stats),
		.leases = clients->nleases,
		.queues = clients->nqueues,
		.mappings = clients->nmappings,
		.proxy_blocks = clients->proxy_blocks,
	};
	pthread_mutex_lock(&clients->lock);
	LIST_FOREACH(conn, &clients->connections, link)
		stats->connections += !conn->ended;
	pthread_mutex_unlock(&clients->lock);
	for (uint32_t i = 0; i < layout->nmembers; i++) {
		struct ssd *ssd = ssd_from_block(layout->members[i]);
		struct ssd_status status;

		if (!ssd)
			continue;
		ssd_status(ssd, &status);
		stats->daemon_commands += status.commands;
		stats->resets += status.resets;
	}
}

/* Each list_ function needs the lock, and has a zeroed page. */
static void list_volume(struct clients *clients, struct stats_page *page)
{
	struct stats_row *row = &page->rows[page->nrows++];
	struct gnv_counters *sum = &row->counters;
	const struct tally *tally;

	*sum = clients->past.volume;
	row->mount_errors = (uint32_t)damage_count(clients->config.fs, 0);
	sum->count[GNV_ERRORS] += row->mount_errors;
	TAILQ_FOREACH(tally, &clients->queue_tallies, link)
		counters_sum(sum, tally->counters);
}

static void list_mount(struct clients *clients, struct stats_page *page)
{
	struct fs_traffic traffic = fs_get_traffic(clients->config.fs);
	unsigned long long *count = page->rows[page->nrows++].counters.count;

	count[GNV_COMMANDS] = traffic.requests;
	count[GNV_BYTES_STAGED] = traffic.read_bytes + traffic.written_bytes;
	count[GNV_BYTES_WRITTEN] = traffic.written_bytes;
	count[GNV_ERRORS] = traffic.errors + damage_count(clients->config.fs, 0);
}

static void list_file(struct clients *clients, uint64_t ino, struct stats_page *page)
{
	struct gnv_counters *sum = &page->rows[page->nrows++].counters;
	const struct past_file *file = find_file(&clients->past, ino);
	const struct tally *tally;

	if (file)
		*sum = file->counters;
	sum->count[GNV_ERRORS] += damage_count(clients->config.fs, ino);
	TAILQ_FOREACH(tally, &clients->lease_tallies, link)
		if (tally->ino == ino)
			counters_sum(sum, tally->counters);
}

static void name_row(const struct clients *clients, uint32_t member, struct stats_row *row)
{
	snprintf(row->name, sizeof(row->name), "%s",
		 lease_layout(clients->config.fs)->members[member]->name);
}

static void list_devices(struct clients *clients, struct stats_page *page)
{
	const struct lease_layout *layout = lease_layout(clients->config.fs);
	const struct tally *tally;

	for (uint32_t i = page->first; i < layout->nmembers && page->nrows < STATS_PAGE_ROWS; i++) {
		struct stats_row *row = &page->rows[page->nrows++];
		struct ssd *ssd = ssd_from_block(layout->members[i]);

		name_row(clients, i, row);
		counters_sum(&row->counters, &clients->devices[i]);
		TAILQ_FOREACH(tally, &clients->queue_tallies, link)
			if (tally->on_ssd && tally->member == i)
				counters_sum(&row->counters, tally->counters);
		row->counters.count[GNV_RESETS] = ssd ? ssd_generation(ssd) : 0;
	}
}

static void list_queues(struct clients *clients, struct stats_page *page)
{
	const struct tally *tally;
	uint32_t index = 0;

	TAILQ_FOREACH(tally, &clients->queue_tallies, link) {
		struct stats_row *row = &page->rows[page->nrows];

		if (index++ < page->first)
			continue;
		*row = (struct stats_row){ .serial = tally->serial,
					   .pid = tally->pid,
					   .depth = tally->depth,
					   .for_kernels = tally->for_kernels };
		if (tally->on_ssd)
			name_row(clients, tally->member, row);
		counters_sum(&row->counters, tally->counters);
		if (++page->nrows == STATS_PAGE_ROWS)
			break;
	}
}

void clients_list_stats(struct clients *clients, uint64_t ino, uint32_t scope, uint32_t first,
			struct stats_page *page)
{
	*page = (struct stats_page){ .scope = scope, .first = first };
	pthread_mutex_lock(&clients->lock);
	if (scope == STATS_VOLUME && !first)
		list_volume(clients, page);
	else if (scope == STATS_MOUNT && !first)
		list_mount(clients, page);
	else if (scope == STATS_FILE && !first)
		list_file(clients, ino, page);
	else if (scope == STATS_DEVICES)
		list_devices(clients, page);
	else if (scope == STATS_QUEUES)
		list_queues(clients, page);
	pthread_mutex_unlock(&clients->lock);
}
