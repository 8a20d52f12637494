/* For the driver's unit tests: an emulated SSD, and a client with a queue pair on it. */
#include "tests/ssd/rig.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The SQ starts in the middle of a page, so a deep one crosses into the next. */
#define SQ_OFF (32 * KIB)
#define CQ_OFF (128 * KIB)
#define CHAIN_OFF (192 * KIB)
#define LISTS_OFF (256 * KIB)
#define DATA_OFF (CLIENT_BYTES - CLIENT_DATA_BYTES)

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char log_text[64 * KIB];

static void keep_line(const char *line)
{
	size_t used;

	pthread_mutex_lock(&log_lock);
	used = strlen(log_text);
	snprintf(log_text + used, sizeof(log_text) - used, "%s\n", line);
	pthread_mutex_unlock(&log_lock);
}

void rig_keep_log(void)
{
	ssd_set_hooks(&(struct ssd_hooks){ .log = keep_line });
}

unsigned rig_count_logged(const char *words)
{
	unsigned count = 0;

	pthread_mutex_lock(&log_lock);
	for (const char *at = log_text; (at = strstr(at, words)); at++)
		count++;
	pthread_mutex_unlock(&log_lock);
	return count;
}

void rig_make(struct rig *rig, const char *address)
{
	char name[32];
	int fd;

	*rig = (struct rig){ .address = address };
	rig_keep_log();
	setenv(SSD_FOLDER_VARIABLE, unit_path("."), 1);
	snprintf(name, sizeof(name), "%s.img", address);
	rig->image = unit_pattern_file(name, RIG_BYTES, RIG_SALT);
	snprintf(name, sizeof(name), "%s.ctl", address);
	fd = open(unit_path(name), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	ck_assert_int_eq(ftruncate(fd, sizeof(*rig->control)), 0);
	rig->control = mmap(NULL, sizeof(*rig->control), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ck_assert(rig->control != MAP_FAILED);
	close(fd);
	ssd_control_init(rig->control);
}

int rig_try_open(struct rig *rig, unsigned flags)
{
	int err = block_open(rig->address, flags, &rig->dev, &rig->diag);

	rig->ssd = err ? NULL : ssd_from_block(rig->dev);
	return err;
}

void rig_open(struct rig *rig)
{
	ck_assert_msg(!rig_try_open(rig, BLOCK_OPEN_WRITE), "%s", rig->diag.text);
}

struct ssd_status rig_status(struct rig *rig)
{
	struct ssd_status status;

	ssd_status(rig->ssd, &status);
	return status;
}

void rig_close(struct rig *rig)
{
	ck_assert_uint_eq(rig_status(rig).queues_held, 0);
	ck_assert_uint_eq(rig->control->client_queues * !rig_status(rig).lost, 0);
	block_close(rig->dev);
	ck_assert_uint_eq(rig->control->dma_faults, 0);
	ck_assert_uint_eq(rig->control->invalid_commands, 0);
	ck_assert_uint_eq(rig->control->bus_master, 0);
}

static void *close_dev(void *dev)
{
	block_close(dev);
	return NULL;
}

pthread_t rig_start_closing(struct rig *rig)
{
	pthread_t thread;

	ck_assert_int_eq(pthread_create(&thread, NULL, close_dev, rig->dev), 0);
	RIG_AWAIT(rig_count_logged("stays open until no program has its doorbells mapped"));
	return thread;
}

void rig_expect_pattern(const void *buf, size_t len_bytes, uint64_t off_bytes, uint64_t salt)
{
	void *want = malloc(len_bytes);

	unit_pattern(want, len_bytes, off_bytes, salt);
	if (memcmp(buf, want, len_bytes) != 0)
		ck_abort_msg("the %zu bytes at %llu are wrong", len_bytes,
			     (unsigned long long)off_bytes);
	free(want);
}

void rig_expect_guard(const void *buf, size_t len_bytes)
{
	for (size_t i = 0; i < len_bytes; i++)
		if (((const uint8_t *)buf)[i] != RIG_GUARD)
			ck_abort_msg("guard byte %zu was written", i);
}

void rig_expect_medium(const struct rig *rig, size_t len_bytes, uint64_t off_bytes, uint64_t salt)
{
	int fd = open(rig->image, O_RDONLY | O_CLOEXEC);
	void *buf = malloc(len_bytes);

	ck_assert_int_eq(pread(fd, buf, len_bytes, (off_t)off_bytes), (ssize_t)len_bytes);
	rig_expect_pattern(buf, len_bytes, off_bytes, salt);
	free(buf);
	close(fd);
}

void rig_expect_readable(struct rig *rig)
{
	char buf[3 * BLOCK_BYTES];

	ck_assert_int_eq(block_read(rig->dev, buf, sizeof(buf), RIG_BYTES - sizeof(buf)), 0);
	rig_expect_pattern(buf, sizeof(buf), RIG_BYTES - sizeof(buf), RIG_SALT);
}

void rig_expect_message(const struct rig *rig, const char *words)
{
	ck_assert_msg(strstr(rig->diag.text, words) && strstr(rig->diag.text, rig->address),
		      "no `%s` in `%s`", words, rig->diag.text);
}

static struct gnv_dma part(const struct client *client, uint64_t off_bytes)
{
	return (struct gnv_dma){ client->memory.ptr + off_bytes, client->memory.iova + off_bytes };
}

void client_adopt(struct client *client, struct rig *rig, void *ptr)
{
	*client = (struct client){ .rig = rig, .memory.ptr = ptr };
	ck_assert_int_eq(ssd_map(rig->ssd, ptr, CLIENT_BYTES, &client->memory.iova, NULL), 0);
	client->data = part(client, DATA_OFF);
	client->chain = part(client, CHAIN_OFF);
	memset(client->data.ptr, RIG_GUARD, CLIENT_DATA_BYTES);
}

void client_map(struct client *client, struct rig *rig)
{
	uint8_t *ptr = mmap(NULL, CLIENT_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int fd = memfd_create("client", MFD_CLOEXEC);

	ck_assert_int_eq(ftruncate(fd, CLIENT_BYTES), 0);
	for (uint64_t off = 0; off < CLIENT_BYTES; off += CLIENT_PAGE_BYTES)
		ck_assert_ptr_eq(mmap(ptr + off, CLIENT_PAGE_BYTES, PROT_READ | PROT_WRITE,
				      MAP_SHARED | MAP_FIXED, fd,
				      (off_t)(CLIENT_BYTES - CLIENT_PAGE_BYTES - off)),
				 ptr + off);
	close(fd);
	client_adopt(client, rig, ptr);
}

int client_try_create(struct client *client, uint32_t depth)
{
	struct gnv_dma sq = part(client, SQ_OFF), cq = part(client, CQ_OFF);
	int err;

	memset(client->memory.ptr, 0, CHAIN_OFF);
	client->queue = NULL;
	err = ssd_queue_create(client->rig->ssd, depth, sq.iova, cq.iova, &client->queue,
			       &client->rig->diag);
	if (err)
		return err;
	client->q = (struct gnv_queue){
		.sq = (struct gnv_sqe *)sq.ptr,
		.cq = (struct gnv_cqe *)cq.ptr,
		.sq_doorbell = (uint32_t *)client->queue->sq_doorbell,
		.cq_doorbell = (uint32_t *)client->queue->cq_doorbell,
		.prp_lists = part(client, LISTS_OFF),
		.depth = depth,
	};
	return 0;
}

void client_open(struct client *client, struct rig *rig, uint32_t depth)
{
	client_map(client, rig);
	ck_assert_msg(!client_try_create(client, depth), "%s", rig->diag.text);
}

void client_close(struct client *client)
{
	if (client->queue)
		ssd_queue_release(client->queue);
	ssd_unmap(client->rig->ssd, client->memory.iova);
	munmap(client->memory.ptr, CLIENT_BYTES);
}

/* A list that may run over its page, whose last entry then leads to the next. */
static void set_long_data(struct client *client, struct gnv_sqe *sqe, uint64_t iova,
			  uint32_t len_bytes)
{
	const uint32_t per_page = GNV_PAGE_BYTES / sizeof(uint64_t);
	uint64_t *list = (uint64_t *)client->chain.ptr, end = iova + len_bytes;
	uint32_t nentries = 0;

	sqe->prp1 = iova;
	sqe->prp2 = client->chain.iova;
	for (uint64_t page = round_up(iova + 1, GNV_PAGE_BYTES); page < end;
	     page += GNV_PAGE_BYTES) {
		if (nentries == per_page - 1 && page + GNV_PAGE_BYTES < end)
			list[nentries++] = client->chain.iova + GNV_PAGE_BYTES;
		list[nentries++] = page;
	}
}

void client_send(struct client *client, uint32_t slot, uint8_t opcode, uint64_t off_bytes,
		 uint32_t len_bytes, uint64_t data_off)
{
	const struct ssd_facts *facts = ssd_facts(client->rig->ssd);
	uint32_t position = gnv_sq_take_positions(&client->q, 1);
	struct gnv_sqe sqe = {
		.opcode = opcode,
		.cid = (uint16_t)slot,
		.nsid = facts->nsid,
		.cdw10 = (uint32_t)(off_bytes >> facts->lba_shift),
		.cdw12 = (len_bytes >> facts->lba_shift) - 1,
	};

	if (len_bytes > GNV_PRP_ENTRIES * GNV_PAGE_BYTES)
		set_long_data(client, &sqe, client->data.iova + data_off, len_bytes);
	else
		gnv_sqe_set_data(&client->q, &sqe, client->data.iova + data_off, len_bytes);
	gnv_sq_write(&client->q, position, &sqe);
	gnv_sq_mark_ready(&client->q, position, 1);
	gnv_sq_publish(&client->q);
}

static bool has_completed(struct gnv_queue *q, uint32_t slot)
{
	while (gnv_cq_lock(q))
		gnv_cq_reap(GNV_SOLO, q);
	return gnv_slot_status(q, slot);
}

uint32_t client_wait(struct client *client, uint32_t slot)
{
	RIG_AWAIT(has_completed(&client->q, slot));
	return gnv_slot_status(&client->q, slot) & GNV_STATUS_MASK;
}

void client_expect_readable(struct client *client)
{
	memset(client->data.ptr, RIG_GUARD, 2 * BLOCK_BYTES);
	client_send(client, 0, GNV_OP_READ, 5 * MIB, 2 * BLOCK_BYTES, 0);
	ck_assert_uint_eq(client_wait(client, 0), 0);
	rig_expect_pattern(client->data.ptr, 2 * BLOCK_BYTES, 5 * MIB, RIG_SALT);
}
