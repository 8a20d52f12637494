/* What gnv_read_files() and gnv_write_files() share: checks, folders, and rounds.
 *
 * The kernel opens each folder. Where its daemon can answer for the names in it, one request serves
 * many files. Every object that is left then goes the usual way, by a descriptor of its own. */
#ifndef GPU_HOST_NAMED_H
#define GPU_HOST_NAMED_H

#include "gpu/host/calls.h"

#define NAMED_FOLDERS 32U /* in a round */
#define NAMED_FILES 32U   /* that the usual way has open at once */

struct named_folder {
	const char *path; /* the start of a name, with its last slash */
	size_t path_bytes;
	int fd;               /* may be O_PATH; or -errno */
	struct source source; /* with no descriptor: only for its token */
	bool has_token;
};

struct named_entry {
	struct gnv_object *object; /* whose result is HOST_PENDING until it is done */
	struct named_folder *folder;
	const char *base; /* the rest of its name */
	size_t len_bytes;
};

/* Each array has a place for each entry. */
struct named_round {
	int dirfd;
	unsigned flags;
	bool is_confined; /* by Landlock, which must then see every file */
	dev_t pinged_dev; /* whose daemon this call asked last */
	bool is_stopped;  /* that daemon */
	struct settings settings;
	struct host_terms terms; /* its session is NULL until a folder has a token */
	struct named_folder folders[NAMED_FOLDERS];
	size_t nfolders;
	struct named_entry *entries;
	size_t count;
	struct named_entry **picked;
	struct host_segment *segments;
	struct lease_want *wants;

	const struct gnv_object *failed; /* the first of the call */
	struct diag why;
};

/* Checks the objects, and calls `run` on those that are sound, a round at a time. */
int named_call(int dirfd, struct gnv_object *objects, size_t count, unsigned flags,
	       unsigned known_flags, void (*run)(struct named_round *round));

/* Sets the object's result. An error takes the thread's message. */
void named_end(struct named_round *round, const struct named_entry *entry, ssize_t result);

/* Whether it is worth opening something in the folder, to get a token. */
bool named_may_have_daemon(const struct named_round *round, const struct named_folder *folder);

/* Gets the folder's token, if it can, from a descriptor that stays the caller's. */
void named_attach(struct named_round *round, struct named_folder *folder, int fd);

/* Fills `picked` with up to `most` pending entries from *next on, and returns how many. */
size_t named_pick(struct named_round *round, size_t *next, size_t most,
		  bool (*suits)(const struct named_entry *entry));

struct host_segment named_segment(const struct named_entry *entry, gnv_file *file,
				  struct lease *lease);

/* Gives the round's first `count` segments to `move`, by runs of one session. Each has a file, or
 * has failed. */
void named_move(struct named_round *round, size_t count,
		void (*move)(const struct host_terms *terms, struct host_segment *segments,
			     size_t count));

#endif
