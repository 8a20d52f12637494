/* Watching, claiming and keeping a volume, through the two owner records of its header. */
#include "fs/core/volume/owner.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "common/thread.h"
#include "common/util.h"
#include "fs/core/volume/host.h"

#define DEFAULT_BEAT_MS 2000
#define TERM_BEATS 3
#define WATCH_BEATS 5
#define READER_TERM_NS (400 * NS_PER_MS) /* a new writer waits it out; part of the format */
#define READER_POLL_NS (READER_TERM_NS / 2)
#define WATCH_POLL_NS (50 * NS_PER_MS)

/* In the order of their blocks. */
enum {
	CLAIM,
	HOLDER,
	NRECORDS
};

_Static_assert(OWNER_BLOCK == CLAIM_BLOCK + HOLDER, "one read gets both");

struct records {
	struct disk_owner at[NRECORDS];
};

struct owner {
	struct volume vol; /* only its devices, label and log */
	struct owner_options options;
	bool must_fence; /* the last owner may be alive, and is to find out before we write */
	bool blind;      /* the records could not be read */
	pthread_t thread;
	bool has_thread;
	_Atomic uint64_t good_until_ns;

	pthread_mutex_t lock; /* guards the rest, and is held across the records' I/O */
	pthread_cond_t wake;
	struct disk_owner self;
	struct records seen; /* when it was opened */
	bool claimed, lost, stopping;
};

/* It counts the time in which the host was suspended. */
static uint64_t term_clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static uint64_t beats_ns(const struct disk_owner *record, unsigned count)
{
	return count * NS_PER_MS * record->beat_ms;
}

/* A blank record reads as released, and a damaged one as that of a stranger. Both have epoch 0. */
static struct disk_owner decode(const void *sector)
{
	static const struct disk_owner blank;
	struct disk_owner record = *(const struct disk_owner *)sector;

	if (memcmp(&record, &blank, sizeof(blank)) == 0)
		return (struct disk_owner){ .flags = OWNER_INODES_OUT };
	if (memcmp(record.seal.magic, OWNER_MAGIC, sizeof(record.seal.magic)) != 0 ||
	    !seal_holds(&record.seal, sizeof(record)) || record.presence > OWNER_BEATING ||
	    record.beat_ms > MAX_BEAT_MS || record.epoch >= MAX_COUNTER)
		return (struct disk_owner){ .presence = OWNER_BEATING,
					    .beat_ms = DEFAULT_BEAT_MS,
					    .flags = OWNER_INODES_OUT };
	record.host[sizeof(record.host) - 1] = record.program[sizeof(record.program) - 1] = 0;
	return record;
}

static int read_records(struct block_dev *dev, struct records *out)
{
	_Alignas(BLOCK_BYTES) char blocks[NRECORDS][BLOCK_BYTES];
	int err = block_read(dev, blocks, sizeof(blocks), (uint64_t)CLAIM_BLOCK * BLOCK_BYTES);

	if (err)
		memset(blocks, 0xff, sizeof(blocks));
	for (unsigned i = 0; i < NRECORDS; i++)
		out->at[i] = decode(blocks[i]);
	return err;
}

/* Only the device with the commit records decides. The others have a copy, for those who open one
 * of them alone. */
static int write_record(struct owner *owner, unsigned which)
{
	_Alignas(BLOCK_BYTES) char block[BLOCK_BYTES] = { 0 };
	struct block_req reqs[FS_MAX_DEVICES];
	const struct volume *vol = &owner->vol;
	size_t count = 0;

	owner->self.time_sec = time(NULL);
	owner->self.nbeats++;
	memcpy(owner->self.uuid, vol->label.uuid, sizeof(owner->self.uuid));
	seal_set(&owner->self.seal, OWNER_MAGIC, sizeof(owner->self));
	memcpy(block, &owner->self, sizeof(owner->self));
	for (unsigned i = 0; i < vol->ndevs; i++)
		if (which == HOLDER || i == volume_primary_index(vol))
			reqs[count++] = (struct block_req){
				.dev = vol->devs[i],
				.op = BLOCK_WRITE,
				.off_bytes = (uint64_t)(CLAIM_BLOCK + which) * BLOCK_BYTES,
				.len_bytes = BLOCK_BYTES,
				.buf = block,
			};
	block_run(reqs, count);
	return reqs[which == HOLDER ? volume_primary_index(vol) : 0].result;
}

/* The claim matters until its maker has become the holder, and while it may have won a race. */
static bool claim_is_open(const struct records *records)
{
	const struct disk_owner *claim = &records->at[CLAIM], *holder = &records->at[HOLDER];

	return claim->nonce != holder->nonce && claim->epoch >= holder->epoch;
}

static struct diag name_of(const struct records *records)
{
	const struct disk_owner *who = &records->at[claim_is_open(records) ? CLAIM : HOLDER];
	struct diag name = { "another program" };

	if (who->pid)
		diag_format(&name, "%s (process %" PRIu64 ") on host %s", who->program, who->pid,
			    who->host);
	return name;
}

static int refuse(const struct block_dev *dev, const struct records *records, const char *fix,
		  struct diag *diag)
{
	return diag_set(diag, -EBUSY, "%s: is in use by %s; %s", dev->name, name_of(records).text,
			fix);
}

static enum verdict judge(const struct disk_owner *self, const struct records *records)
{
	enum verdict verdict = host_judge(self, &records->at[HOLDER]);

	if (claim_is_open(records))
		verdict = MAX(verdict, host_judge(self, &records->at[CLAIM]));
	return verdict;
}

/* Returns whether the records changed in the time that a live owner needs for several beats. */
static bool watch(struct block_dev *dev, struct records *records)
{
	uint64_t end_ns = term_clock_ns() + MAX(beats_ns(&records->at[CLAIM], WATCH_BEATS),
						beats_ns(&records->at[HOLDER], WATCH_BEATS));
	struct records first = *records;
	bool last;

	do {
		sleep_ns(WATCH_POLL_NS);
		last = term_clock_ns() >= end_ns;
		read_records(dev, records);
		if (memcmp(records, &first, sizeof(first)) != 0)
			return true;
	} while (!last);
	return false;
}

static int await_no_writer(struct owner *owner, struct block_dev *dev, struct diag *diag)
{
	struct records *seen = &owner->seen;
	enum verdict verdict;

	host_describe(dev, &owner->self);
	owner->blind = read_records(dev, seen) != 0;
	verdict = judge(&owner->self, seen);
	if (verdict == VERDICT_WATCH && watch(dev, seen) &&
	    judge(&owner->self, seen) != VERDICT_GONE)
		return refuse(dev, seen, "unmount it there first", diag);
	if (verdict == VERDICT_UNKNOWN && !owner->options.take_over)
		return refuse(dev, seen,
			      "unmount it there first; if that has ended, or this is a copy, run "
			      "fsck.gpunvme -y --take-over",
			      diag);
	owner->must_fence = verdict == VERDICT_A_COPY || verdict == VERDICT_UNKNOWN;
	return 0;
}

int fs_check_unowned(struct block_dev *dev, struct diag *diag)
{
	struct owner owner = { 0 };

	return fs_probe(dev, NULL) ? 0 : await_no_writer(&owner, dev, diag);
}

void owner_identify(struct block_dev *dev, struct fs_device_info *out)
{
	struct disk_owner self;
	struct records records;
	const struct disk_owner *holder = &records.at[HOLDER];

	host_describe(dev, &self);
	read_records(dev, &records);
	out->owned = holder->presence != OWNER_RELEASED && holder->pid &&
		     !host_saw_it_end(&self, holder);
	out->owner_pid = holder->pid;
	memcpy(out->owner_host, holder->host, sizeof(out->owner_host));
	memcpy(out->owner_program, holder->program, sizeof(out->owner_program));
}

int owner_open(struct volume *vol, struct block_dev *const *devs, size_t ndevs, bool writable,
	       const struct owner_options *options, struct diag *diag)
{
	int err = label_match(vol, devs, ndevs, writable, diag);
	struct owner *owner;

	if (err)
		return err;
	vol->owner = owner = calloc(1, sizeof(*owner));
	if (!owner)
		return diag_set(diag, -ENOMEM, "out of memory");
	owner->vol = *vol;
	owner->options = *options;
	pthread_mutex_init(&owner->lock, NULL);
	pthread_cond_init(&owner->wake, NULL);
	err = await_no_writer(owner, volume_primary(vol), diag);
	owner->self.beat_ms = options->beat_ms ?: DEFAULT_BEAT_MS;
	owner->self.flags = owner->seen.at[HOLDER].flags & OWNER_INODES_OUT;
	for (unsigned i = 0; i < vol->ndevs; i++)
		owner->self.presence = MAX(owner->self.presence, host_presence(vol->devs[i]));
	if (owner->self.presence == OWNER_ALONE || owner->blind)
		owner->good_until_ns = UINT64_MAX;
	else if (!err) /* the last owner may have changed them meanwhile */
		err = label_match(vol, devs, ndevs, writable, diag);
	return err;
}

bool owner_inodes_out(const struct owner *owner)
{
	return owner->self.flags & OWNER_INODES_OUT;
}

void owner_set_inodes_out(struct owner *owner, bool out)
{
	pthread_mutex_lock(&owner->lock);
	owner->self.flags = out ? OWNER_INODES_OUT : 0;
	pthread_mutex_unlock(&owner->lock);
}

/* A writer ignores its own epoch, which the loser of its race may have written late, and those of
 * writers before it. mkfs leaves the records blank, and then those of another volume. */
static bool is_ours(const struct owner *owner, const struct records *now)
{
	const struct disk_owner *holder = &now->at[HOLDER], *self = &owner->self;

	if (!owner->claimed)
		return memcmp(now, &owner->seen, sizeof(*now)) == 0;
	if (!holder->epoch)
		return holder->presence != OWNER_RELEASED;
	return MAX(now->at[CLAIM].epoch, holder->epoch) <= self->epoch &&
	       memcmp(holder->uuid, self->uuid, sizeof(self->uuid)) == 0;
}

static int look(struct owner *owner)
{
	struct block_dev *dev = volume_primary(&owner->vol);
	struct records now;

	if (owner->lost || read_records(dev, &now))
		return -EIO;
	if (is_ours(owner, &now))
		return 0;
	volume_log(&owner->vol,
		   "%s: %s has taken the volume, so every call here now fails; unmount it",
		   dev->name, name_of(&now).text);
	owner->lost = true;
	owner->good_until_ns = 0;
	pthread_cond_signal(&owner->wake);
	return -EIO;
}

/* After a lapse, someone may be claiming the volume, or reading it. We write and then read, as a
 * claimant does, so one of us sees the other. */
static int renew(struct owner *owner)
{
	uint64_t start_ns = term_clock_ns();
	int err = look(owner);

	if (!err && owner->claimed && owner->self.presence == OWNER_BEATING) {
		err = write_record(owner, HOLDER);
		if (!err && term_clock_ns() >= owner->good_until_ns) {
			sleep_ns(READER_TERM_NS);
			start_ns = term_clock_ns();
			err = look(owner) ?: write_record(owner, HOLDER);
		}
	}
	if (!err)
		owner->good_until_ns =
			start_ns +
			(owner->claimed ? beats_ns(&owner->self, TERM_BEATS) : READER_TERM_NS);
	return err ? -EIO : 0;
}

int owner_check(struct owner *owner)
{
	uint64_t now;
	int err;

	if (!owner || owner->good_until_ns == UINT64_MAX)
		return 0;
	now = term_clock_ns();
	if (now < owner->good_until_ns)
		return 0;
	pthread_mutex_lock(&owner->lock);
	err = now < owner->good_until_ns ? 0 : renew(owner);
	pthread_mutex_unlock(&owner->lock);
	return err;
}

static void *keep(void *arg)
{
	struct owner *owner = arg;
	bool lost;

	pthread_mutex_lock(&owner->lock);
	while (!owner->stopping && !owner->lost) {
		struct timespec due = timespec_from_ns(
			now_ns() + (owner->claimed ? beats_ns(&owner->self, 1) : READER_POLL_NS));

		if (owner->claimed && owner->self.presence != OWNER_BEATING)
			pthread_cond_wait(&owner->wake, &owner->lock);
		else if (pthread_cond_clockwait(&owner->wake, &owner->lock, CLOCK_MONOTONIC,
						&due) == ETIMEDOUT)
			renew(owner);
	}
	lost = !owner->stopping;
	pthread_mutex_unlock(&owner->lock);
	if (lost && owner->options.lost)
		owner->options.lost(owner->options.ctx);
	return NULL;
}

int owner_follow(struct owner *owner, struct diag *diag)
{
	int err;

	if (owner->has_thread || owner->good_until_ns == UINT64_MAX)
		return 0;
	err = thread_start(&owner->thread, "fs-owner", keep, owner);
	owner->has_thread = !err;
	return err ? diag_set(diag, err, "cannot start a thread: %s", strerror(-err)) : 0;
}

/* Lamport's splitter: of those who saw the same holder, at most one gets through, however slow each
 * is. Both may be refused. */
static int race(struct owner *owner, struct records *now)
{
	struct block_dev *dev = volume_primary(&owner->vol);
	const struct disk_owner *before = &owner->seen.at[HOLDER];
	int err = read_records(dev, now);

	if (!err && !owner->blind && memcmp(now, &owner->seen, sizeof(*now)) != 0)
		return -EBUSY;
	err = write_record(owner, CLAIM);
	if (!err && !owner->blind) {
		err = read_records(dev, now);
		if (!err && memcmp(&now->at[HOLDER], before, sizeof(*before)) != 0) {
			now->at[CLAIM] = now->at[HOLDER];
			return -EBUSY;
		}
	}
	err = err ?: write_record(owner, HOLDER) ?: read_records(dev, now);
	return err ?: now->at[CLAIM].nonce == owner->self.nonce ? 0 : -EBUSY;
}

static int claim(struct owner *owner, struct diag *diag)
{
	struct block_dev *dev = volume_primary(&owner->vol);
	struct records now;
	uint64_t nonce;
	int err;

	if (getrandom(&nonce, sizeof(nonce), 0) < 0)
		return diag_set(diag, -errno, "cannot get random bytes: %m");
	owner->self.nonce = nonce;
	owner->self.claimed_dev = host_claimed_device(dev);
	owner->self.epoch = owner->seen.at[HOLDER].epoch + 1;
	err = race(owner, &now);
	if (err == -EBUSY)
		return refuse(dev, &now, "it was opened there at the same moment", diag);
	if (err)
		return diag_set(diag, err, "%s: cannot write to it: %s", dev->name, strerror(-err));
	owner->claimed = true;
	if (owner->self.presence == OWNER_ALONE)
		return 0;
	if (owner->must_fence)
		sleep_ns(beats_ns(&owner->seen.at[HOLDER], TERM_BEATS));
	else if (owner->self.presence == OWNER_LOCKING && host_image_has_others(dev))
		sleep_ns(READER_TERM_NS);
	/* So a writer that beats waits for the readers, as after a lapse. */
	owner->good_until_ns = 0;
	if (renew(owner))
		return refuse(dev, &now, "it was opened there at the same moment", diag);
	return owner_follow(owner, diag);
}

/* A reader's threads may be checking, and must not take our own claim for a stranger's. */
int owner_claim(struct owner *owner, struct diag *diag)
{
	int err;

	pthread_mutex_lock(&owner->lock);
	err = owner->claimed ? 0 : claim(owner, diag);
	pthread_mutex_unlock(&owner->lock);
	return err;
}

static void stop(struct owner *owner)
{
	if (!owner->has_thread)
		return;
	pthread_mutex_lock(&owner->lock);
	owner->stopping = true;
	pthread_cond_signal(&owner->wake);
	pthread_mutex_unlock(&owner->lock);
	pthread_join(owner->thread, NULL);
	owner->has_thread = false;
}

/* It leaves no name behind, since images are handed on. */
void owner_release(struct owner *owner)
{
	if (!owner || !owner->claimed)
		return;
	stop(owner);
	if (owner_check(owner))
		return;
	owner->self = (struct disk_owner){ .epoch = owner->self.epoch,
					   .nonce = owner->self.nonce,
					   .flags = owner->self.flags };
	if (!write_record(owner, CLAIM) && !write_record(owner, HOLDER))
		volume_flush(&owner->vol, true);
}

int owner_create(struct volume *vol)
{
	struct owner owner = { .vol = *vol, .self.epoch = 1 };

	return write_record(&owner, HOLDER);
}

void owner_free(struct owner *owner)
{
	if (!owner)
		return;
	stop(owner);
	pthread_cond_destroy(&owner->wake);
	pthread_mutex_destroy(&owner->lock);
	free(owner);
}
