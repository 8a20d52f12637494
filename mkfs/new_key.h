/* Where a new user's key comes from, as a command line says. */
#ifndef MKFS_NEW_KEY_H
#define MKFS_NEW_KEY_H

#include "fs/core/volume/key.h"

struct new_key {
	const char *path; /* NULL to ask */
	struct key_cost cost;
};

/* The values of --kdf-memory and --kdf-passes. */
int new_key_parse_memory(struct new_key *source, const char *text, struct diag *diag);
int new_key_parse_passes(struct new_key *source, const char *text, struct diag *diag);

/* Reads the file, or asks twice. `option` is the one that names a file. */
int new_key_get(const struct new_key *source, const char *option, struct user_key **out,
		struct diag *diag);

#endif
