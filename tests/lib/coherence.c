/* coherence FOLDER SEED OPERATIONS [PAGE_BYTES]: a model test of the library beside POSIX.
 *
 * Processes and their threads work on a few files, which are cut into slots that share pages. A
 * thread takes a slot for one operation, so the model knows each slot's bytes exactly, while its
 * neighbours change by other means. The parent signals, stops and kills the processes. The seed
 * fixes the slots and each thread's choices, but not how the threads interleave.
 *
 * With PAGE_BYTES, a store through a mapping dirties all that a page of that size would hold, and
 * the library is told that size. */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util.h"
#include "gpunvme.h"

#define NPROCESSES 4
#define NTHREADS 3
#define NFILES 3 /* the first keeps its size; the others are cut, and grow again */
#define NSLOTS 24
#define LEASED_BYTES (64 * KIB) /* from here on, a volume takes a library write in one step */
#define MAX_SLOT_BYTES (2 * LEASED_BYTES)
#define SLOTS_PER_GIB 7 /* a lease grows no further than its GiB, so a file has several */
#define NOISE_BYTES MIB
#define OPERATIONS_PER_KILL 1500
#define OPERATIONS_PER_PLACE 500
#define FAULTS_SHOWN 20

/* The bytes of `noise` from `start`, and then zeros. */
struct content {
	uint32_t start, len_bytes;
};

struct slot {
	off_t off;
	uint32_t len_bytes;
	atomic_int owner;     /* a process, or 0. It guards the rest */
	struct content now;   /* while `changing`, what it was */
	struct content next;  /* while `changing` */
	uint32_t least_bytes; /* that lie within the file */
	bool changing, in_one_step;
	bool unknown; /* after a fault or a kill, until it is written */
	const char *changed_by;
};

static struct model {
	atomic_ulong noperations, nfaults;
	struct slot slots[NFILES][NSLOTS];
} * model;

/* A process closes none of these, so its locks should stay. */
static struct file {
	int fd, direct_fd;
	gnv_file *gnv;
	uint8_t *map;
} files[NFILES];

struct actor {
	unsigned short random[3];
	struct file *file;
	struct slot *slots, *slot; /* the file's, and the one that it has taken */
	gnv_file *gnv;
	gnv_batch *batch;
	uint8_t *buf;
};

static uint8_t noise[NOISE_BYTES + MAX_SLOT_BYTES], zeros[MAX_SLOT_BYTES];
static unsigned long noperations;
static size_t page_bytes;
static const char *folder;
static bool on_volume;
static pid_t self;

int getpagesize(void)
{
	return (int)(page_bytes ?: (size_t)sysconf(_SC_PAGESIZE));
}

static uint32_t pick(struct actor *actor, size_t count)
{
	return (uint32_t)((size_t)nrand48(actor->random) % count);
}

#define fault(actor, format, ...)                                                                  \
	do {                                                                                       \
		if (model->nfaults++ < FAULTS_SHOWN || getenv("VERBOSE"))                          \
			dprintf(STDOUT_FILENO, "fault: " format " (file %td, %u bytes at %jd)\n",  \
				##__VA_ARGS__, (actor)->file - files, (actor)->slot->len_bytes,    \
				(intmax_t)(actor)->slot->off);                                     \
		(actor)->slot->unknown = true;                                                     \
	} while (0)

/* The ways to read a slot into the buffer, or to write it. Each returns a count or -errno. */

static ssize_t or_errno(ssize_t result)
{
	return result < 0 ? -errno : result;
}

static ssize_t by_read(struct actor *a, uint8_t *buf)
{
	return or_errno(pread(a->file->fd, buf, a->slot->len_bytes, a->slot->off));
}

static ssize_t by_direct_read(struct actor *a, uint8_t *buf)
{
	ssize_t skip = a->slot->off % 4096;
	ssize_t count = or_errno(pread(a->file->direct_fd, buf,
				       round_up((size_t)skip + a->slot->len_bytes, 4096),
				       a->slot->off - skip));

	if (count == -EIO && !on_volume) /* ext4's own answer, beside a store into a hole */
		return by_read(a, buf);
	memmove(buf, buf + skip, a->slot->len_bytes);
	return count < 0 ? count : MIN(MAX(count - skip, 0), (ssize_t)a->slot->len_bytes);
}

static ssize_t by_load(struct actor *a, uint8_t *buf)
{
	memcpy(buf, a->file->map + a->slot->off, a->slot->least_bytes);
	return a->slot->least_bytes;
}

static ssize_t by_gnv_pread(struct actor *a, uint8_t *buf)
{
	return gnv_pread(a->gnv, buf, a->slot->len_bytes, a->slot->off);
}

/* As two entries, which run side by side. */
static ssize_t by_batch(struct actor *a, uint8_t *buf, enum gnv_direction direction)
{
	size_t first = pick(a, a->slot->len_bytes), rest = a->slot->len_bytes - first;
	const struct gnv_io ios[] = {
		{ a->gnv, buf, first, a->slot->off, NULL, direction, 0 },
		{ a->gnv, buf + first, rest, a->slot->off + (off_t)first, buf, direction, 0 },
	};
	struct gnv_event events[2];
	ssize_t counts[2] = { -EIO, -EIO };

	if (gnv_batch_submit(a->batch, ios, 2) || gnv_batch_wait(a->batch, events, 2, 2, -1) != 2)
		return -EIO;
	for (int i = 0; i < 2; i++)
		counts[!!events[i].cookie] = events[i].result;
	if (counts[0] < (ssize_t)first)
		return counts[0];
	return counts[1] < 0 ? counts[1] : counts[0] + counts[1];
}

static ssize_t by_batch_read(struct actor *a, uint8_t *buf)
{
	return by_batch(a, buf, GNV_READ);
}

static ssize_t by_batch_write(struct actor *a, uint8_t *buf)
{
	return by_batch(a, buf, GNV_WRITE);
}

/* As pieces with gaps, and then the gaps. */
static ssize_t by_scatter(struct actor *a, uint8_t *buf)
{
	struct gnv_segment segments[2][4];
	size_t counts[2] = { 0 }, at = 0;
	ssize_t results[2] = { 0 };

	for (size_t i = 0, n; at < a->slot->len_bytes; i++, at += n) {
		n = i == 7 ? a->slot->len_bytes - at : 1 + pick(a, a->slot->len_bytes - at);
		segments[i % 2][counts[i % 2]++] =
			(struct gnv_segment){ 0, 0, a->slot->off + (off_t)at, n, buf + at };
	}
	for (int i = 0; i < 2 && counts[i]; i++) {
		int err = gnv_scatter(&(struct gnv_scatter_list){
			sizeof(struct gnv_scatter_list), GNV_WRITE, &a->gnv, 1, segments[i],
			counts[i], &results[i] });

		if (err)
			return err;
	}
	return results[0] + results[1];
}

static ssize_t by_name(struct actor *a, uint8_t *buf)
{
	char path[4096];
	struct gnv_object object = { path, &(struct iovec){ buf, a->slot->len_bytes }, 1,
				     a->slot->off, 0 };

	snprintf(path, sizeof(path), "%s/coherence%td", folder, a->file - files);
	gnv_read_files(AT_FDCWD, &object, 1, 0);
	return object.result;
}

static ssize_t by_write(struct actor *a, uint8_t *buf)
{
	return or_errno(pwrite(a->file->fd, buf, a->slot->len_bytes, a->slot->off));
}

static ssize_t by_gnv_pwrite(struct actor *a, uint8_t *buf)
{
	return gnv_pwrite(a->gnv, buf, a->slot->len_bytes, a->slot->off);
}

static ssize_t by_store(struct actor *a, uint8_t *buf)
{
	uint64_t off = (uint64_t)a->slot->off, end = off + a->slot->len_bytes;

	if (a->slot->least_bytes < a->slot->len_bytes)
		return by_write(a, buf);
	memcpy(a->file->map + off, buf, a->slot->len_bytes);
	if (page_bytes) /* it stops at the file's end */
		madvise(a->file->map + round_down(off, page_bytes),
			round_up(end, page_bytes) - round_down(off, page_bytes),
			MADV_POPULATE_WRITE);
	return a->slot->len_bytes;
}

struct way {
	const char *name;
	ssize_t (*run)(struct actor *actor, uint8_t *buf);
};

static const struct way reads[] = {
	{ "read", by_read }, { "gnv_pread", by_gnv_pread }, { "a mapping", by_load },
	{ "read", by_read }, { "a batch", by_batch_read },  { "O_DIRECT", by_direct_read },
};
static const struct way writes[] = {
	{ "write", by_write },           { "a mapping", by_store },
	{ "gnv_pwrite", by_gnv_pwrite }, { "gnv_pwrite", by_gnv_pwrite },
	{ "a batch", by_batch_write },   { "a scatter", by_scatter },
};

static uint8_t byte_of(struct content content, size_t at)
{
	return at < content.len_bytes ? noise[content.start + at] : 0;
}

static bool matches(const uint8_t *buf, size_t count, struct content content)
{
	size_t data_bytes = MIN(count, content.len_bytes);

	return !memcmp(buf, noise + content.start, data_bytes) &&
	       !memcmp(buf + data_bytes, zeros, count - data_bytes);
}

static void check_by(struct actor *a, const struct way *way)
{
	const struct slot *slot = a->slot;
	ssize_t count = way->run(a, a->buf);
	size_t at = 0;

	if (count < 0) {
		fault(a, "%s failed: %s", way->name, strerror((int)-count));
	} else if (count < slot->least_bytes) {
		fault(a, "%s is short after %s", way->name, slot->changed_by);
	} else if (!slot->unknown && !matches(a->buf, (size_t)count, slot->now)) {
		while (a->buf[at] == byte_of(slot->now, at))
			at++;
		fault(a, "%s gives %s after %s, from byte %zu", way->name,
		      a->buf[at] ? "old bytes" : "zeros", slot->changed_by, at);
	}
}

static void check(struct actor *a)
{
	check_by(a, &reads[pick(a, ARRAY_SIZE(reads))]);
}

/* A kill may come between any two of these stores. */
static void begin_change(struct slot *slot, struct content next, const char *name, bool in_one_step)
{
	slot->next = next;
	slot->changed_by = name;
	slot->in_one_step = in_one_step;
	atomic_signal_fence(memory_order_seq_cst);
	slot->changing = true;
	atomic_signal_fence(memory_order_seq_cst);
}

static void end_change(struct slot *slot)
{
	slot->now = slot->next;
	atomic_signal_fence(memory_order_seq_cst);
	slot->changing = false;
}

static void write_slot(struct actor *a)
{
	const struct way *way = &writes[pick(a, ARRAY_SIZE(writes))];
	struct slot *slot = a->slot;
	ssize_t count;

	begin_change(slot, (struct content){ pick(a, NOISE_BYTES), slot->len_bytes }, way->name,
		     on_volume && way->run == by_gnv_pwrite && slot->len_bytes >= LEASED_BYTES);
	count = way->run(a, noise + slot->next.start);
	end_change(slot);
	slot->unknown = false;
	if (count != slot->len_bytes)
		fault(a, "%s wrote %zd", way->name, count);
	else
		slot->least_bytes = slot->len_bytes;
}

static void zero_slot(struct actor *a)
{
	int mode = pick(a, 2) ? FALLOC_FL_ZERO_RANGE : FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;

	begin_change(a->slot, (struct content){ 0 }, "fallocate", false);
	if (TEMP_FAILURE_RETRY(fallocate(a->file->fd, mode, a->slot->off, a->slot->len_bytes)))
		fault(a, "fallocate failed: %m");
	end_change(a->slot);
}

/* Also over slots that others are writing, since it changes no byte. */
static void allocate(struct actor *a)
{
	if (TEMP_FAILURE_RETRY(fallocate(a->file->fd, 0, a->slot->off,
					 a->slot->len_bytes + pick(a, MAX_SLOT_BYTES))))
		fault(a, "fallocate failed: %m");
	else
		a->slot->least_bytes = a->slot->len_bytes;
}

static bool take(struct slot *slot)
{
	return atomic_compare_exchange_strong(&slot->owner, &(int){ 0 }, self);
}

/* Within the slot, if it can take all the slots after it. */
static void cut(struct actor *a)
{
	uint32_t kept_bytes = pick(a, 2) ? 0 : pick(a, a->slot->len_bytes);
	struct slot *end = a->slot + 1, *slot;

	while (a->file != files && end < a->slots + NSLOTS && take(end))
		end++;
	if (a->file != files && end == a->slots + NSLOTS) {
		for (slot = a->slot; slot < end; slot++) {
			uint32_t most = slot == a->slot ? kept_bytes : 0;

			slot->least_bytes = MIN(slot->least_bytes, most);
			begin_change(
				slot,
				(struct content){ slot->now.start, MIN(slot->now.len_bytes, most) },
				"truncate", false);
		}
		if (TEMP_FAILURE_RETRY(ftruncate(a->file->fd, a->slot->off + kept_bytes)))
			fault(a, "truncate failed: %m");
		for (slot = a->slot; slot < end; slot++)
			end_change(slot);
	}
	for (slot = a->slot + 1; slot < end; slot++)
		slot->owner = 0;
}

static void stir_cache(struct actor *a)
{
	if (pick(a, 2))
		posix_fadvise(a->file->fd, a->slot->off, MAX_SLOT_BYTES, POSIX_FADV_DONTNEED);
	else
		sync_file_range(a->file->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
}

static void check_size(struct actor *a)
{
	off_t size = pick(a, 2) ? gnv_size(a->gnv) : lseek(a->file->fd, 0, SEEK_END);

	if (a->slot->least_bytes && size < a->slot->off + a->slot->least_bytes)
		fault(a, "the size is too small after %s", a->slot->changed_by);
}

static void write_and_check(struct actor *a)
{
	write_slot(a);
	check(a);
}

/* Holds a lock across calls on a file that it opens and closes. Other threads do theirs too. */
static void under_a_lock(struct actor *a)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = a->slot->off, .l_len = 1 };
	struct flock found = lock;
	bool reopens = !pick(a, 4);

	if (fcntl(a->file->fd, F_SETLK, &lock))
		fault(a, "cannot lock: %m");
	if (reopens && gnv_fdopen(a->file->fd, 0, &a->gnv))
		errx(2, "%s", gnv_last_error());
	write_and_check(a);
	if (reopens)
		gnv_close(a->gnv);
	if (fcntl(a->file->fd, F_OFD_GETLK, &found) || found.l_type == F_UNLCK)
		fault(a, "a lock vanished%s", reopens ? " around gnv_close" : "");
	lock.l_type = F_UNLCK;
	fcntl(a->file->fd, F_SETLK, &lock);
}

static const struct {
	unsigned percent;
	void (*run)(struct actor *actor);
} operations[] = {
	{ 40, check },     { 20, write_slot }, { 15, write_and_check },
	{ 4, zero_slot },  { 3, allocate },    { 6, cut },
	{ 4, stir_cache }, { 4, check_size },  { 4, under_a_lock },
};

/* Threads crowd about one place, which moves on now and then; in a file that is cut, its end. */
static bool take_some_slot(struct actor *a)
{
	unsigned long turn = model->noperations / OPERATIONS_PER_PLACE;
	uint32_t index = pick(a, 8) ? turn % NFILES : pick(a, NFILES);
	uint32_t place = turn / NFILES % NSLOTS;

	a->file = &files[index];
	a->gnv = a->file->gnv;
	a->slots = model->slots[index];
	for (uint32_t i = 0; i < NSLOTS && index; i++)
		if (!i || __atomic_load_n(&a->slots[i].least_bytes, __ATOMIC_RELAXED))
			place = i;
	a->slot = a->slots +
		  (pick(a, 8) ? place + NSLOTS - 3 + pick(a, 7) : pick(a, NSLOTS)) % NSLOTS;
	return take(a->slot);
}

static struct actor actor_of(unsigned seed, unsigned serial)
{
	struct actor actor = {
		.random = { (unsigned short)(serial * 40503), (unsigned short)seed,
			    (unsigned short)((seed >> 16) + (serial >> 16)) },
		.buf = aligned_alloc(4096, MAX_SLOT_BYTES + 8192),
	};

	if (!actor.buf)
		errx(2, "out of memory");
	return actor;
}

/* At a slot that another thread has, so that its pages are read in the middle of a change. */
static void glance(struct actor *a)
{
	if (pread(a->file->fd, a->buf, 1, a->slot->off) < 0 && errno != EINTR)
		err(2, "pread");
	sleep_ns(100 * NS_PER_US);
}

static void *act(void *arg)
{
	struct actor *a = arg;

	if (gnv_batch_create(&a->batch))
		errx(2, "%s", gnv_last_error());
	while (model->noperations < noperations) {
		unsigned i = 0;

		if (!take_some_slot(a)) {
			glance(a);
			continue;
		}
		for (uint32_t dice = pick(a, 100); dice >= operations[i].percent; i++)
			dice -= operations[i].percent;
		operations[i].run(a);
		a->slot->owner = 0;
		model->noperations++;
	}
	return NULL;
}

static void open_files(int oflags, bool by_path)
{
	self = getpid();
	for (struct file *file = files; file < files + NFILES; file++) {
		char path[4096];

		snprintf(path, sizeof(path), "%s/coherence%td", folder, file - files);
		file->fd = open(path, O_RDWR | oflags, 0600);
		file->direct_fd = open(path, O_RDONLY | O_DIRECT);
		file->map = mmap(NULL, (NSLOTS / SLOTS_PER_GIB + 1) * GIB, PROT_READ | PROT_WRITE,
				 MAP_SHARED, file->fd, 0);
		if (file->direct_fd < 0 || file->map == MAP_FAILED)
			err(2, "%s", path);
		if (by_path ? gnv_open(path, O_RDWR, 0, &file->gnv)
			    : gnv_fdopen(file->fd, 0, &file->gnv))
			errx(2, "%s", gnv_last_error());
	}
}

static void ignore(int signal)
{
	(void)signal;
}

/* Two processes in three open the files anew, and the third uses what it inherits. */
static pid_t spawn(unsigned seed, unsigned serial)
{
	struct actor actors[NTHREADS];
	pthread_t threads[NTHREADS];
	pid_t pid = fork();

	if (pid < 0)
		err(2, "fork");
	if (pid)
		return pid;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	self = getpid();
	if (serial % 3)
		open_files(0, serial % 3 == 1);
	for (unsigned i = 0; i < NTHREADS; i++) {
		actors[i] = actor_of(seed, serial * NTHREADS + i);
		if (i && pthread_create(&threads[i], NULL, act, &actors[i]))
			errx(2, "cannot start a thread");
	}
	act(actors);
	for (unsigned i = 1; i < NTHREADS; i++)
		pthread_join(threads[i], NULL);
	_exit(0);
}

/* A write that was to be one step has happened or not, and every way to read says the same. */
static void settle(struct actor *a)
{
	struct slot *slot = a->slot;
	ssize_t count = MAX(by_gnv_pread(a, a->buf), 0);
	bool is_new = count >= slot->next.len_bytes && matches(a->buf, (size_t)count, slot->next);

	slot->changing = false;
	if (is_new)
		slot->now = slot->next;
	if (!slot->in_one_step)
		slot->unknown = true;
	slot->changed_by = "a killed gnv_pwrite";
	check_by(a, &reads[0]);
	check_by(a, &reads[1]);
}

/* Checks the slots that `owner` left, or with 0 all. */
static void check_slots_of(struct actor *a, pid_t owner)
{
	for (int i = 0; i < NFILES * NSLOTS; i++) {
		a->file = &files[i / NSLOTS];
		a->gnv = a->file->gnv;
		a->slot = &model->slots[i / NSLOTS][i % NSLOTS];
		if (a->slot->owner != owner)
			continue;
		if (a->slot->changing)
			settle(a);
		check_by(a, &reads[0]);
		check_by(a, &reads[1]);
		check_by(a, &(struct way){ "gnv_read_files", by_name }); /* it may drop locks */
		a->slot->owner = 0;
	}
}

static void reap(struct actor *a, pid_t pid)
{
	int status;

	waitpid(pid, &status, 0);
	if (status && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) {
		model->nfaults++;
		dprintf(STDOUT_FILENO, "fault: a process ended with status %#x\n", status);
	}
	check_slots_of(a, pid);
}

static bool has_ended(pid_t pid)
{
	siginfo_t info = { 0 };

	return !waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) && info.si_pid;
}

/* Returns how many it killed. */
static unsigned harass(struct actor *a, unsigned seed)
{
	unsigned serial = 1, nkills = 0;
	pid_t pids[NPROCESSES];

	for (int i = 0; i < NPROCESSES; i++)
		pids[i] = spawn(seed, serial++);
	while (model->noperations < noperations) {
		pid_t *victim = &pids[pick(a, NPROCESSES)];
		bool stops = !pick(a, 8);

		if (model->noperations / OPERATIONS_PER_KILL > nkills || has_ended(*victim)) {
			kill(*victim, SIGKILL);
			reap(a, *victim);
			*victim = spawn(seed, serial++);
			nkills++;
		}
		kill(*victim, stops ? SIGSTOP : SIGUSR1);
		sleep_ns(2 * NS_PER_MS);
		if (stops)
			kill(*victim, SIGCONT);
	}
	for (int i = 0; i < NPROCESSES; i++)
		reap(a, pids[i]);
	return nkills;
}

/* A quarter are large, and some of those start or end with a block. A few cross into the next GiB.
 */
static void lay_out(struct actor *a, struct slot *slots)
{
	uint64_t off = 0;

	for (struct slot *slot = slots; slot < slots + NSLOTS; slot++) {
		uint64_t end = off + (pick(a, 4) ? 1 + pick(a, pick(a, 3) ? 200 : 6000)
						 : LEASED_BYTES + pick(a, LEASED_BYTES / 8));

		if ((slot - slots) % SLOTS_PER_GIB == SLOTS_PER_GIB - 1) {
			uint64_t skip = round_up(end, GIB) - off - pick(a, end - off);

			off += skip;
			end += skip;
		}
		end = pick(a, 5) ? end : round_up(end, 4096);
		*slot = (struct slot){ .off = (off_t)off,
				       .len_bytes = (uint32_t)(end - off),
				       .changed_by = "nothing" };
		off = end;
	}
}

int main(int argc, char **argv)
{
	unsigned seed, nkills;
	struct actor actor;

	if (argc < 4 || argc > 5)
		errx(2, "usage: coherence FOLDER SEED OPERATIONS [PAGE_BYTES]");
	folder = argv[1];
	seed = (unsigned)strtoul(argv[2], NULL, 0);
	noperations = strtoul(argv[3], NULL, 0);
	page_bytes = argc > 4 ? strtoul(argv[4], NULL, 0) : 0;
	actor = actor_of(seed, 0);
	model = mmap(NULL, sizeof(*model), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	if (model == MAP_FAILED)
		err(2, "mmap");
	for (size_t i = 0; i < sizeof(noise); i++)
		noise[i] = (uint8_t)(1 + pick(&actor, 255));
	for (int i = 0; i < NFILES; i++)
		lay_out(&actor, model->slots[i]);
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL);
	open_files(O_CREAT | O_TRUNC, false);
	on_volume = strcmp(gnv_path_name(files->gnv), "local");
	nkills = harass(&actor, seed);
	check_slots_of(&actor, 0);
	printf("%s: seed %u, %lu operations, %u kills, %lu faults\n", gnv_path_name(files->gnv),
	       seed, model->noperations, nkills, model->nfaults);
	return model->nfaults != 0;
}
