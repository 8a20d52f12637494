/* What a user unlocks a volume with: a passphrase, or the bytes of a key file. */
#ifndef COMMON_CRYPTO_USER_KEY_H
#define COMMON_CRYPTO_USER_KEY_H

#include <stdbool.h>
#include <stdint.h>

#include "common/diag.h"

#define USER_KEY_MAX_BYTES (1U << 20)

/* In memory from secret_alloc(). It is never empty. */
struct user_key {
	/* The file as it is, if that differs. A version 1 volume may be wrapped in either. */
	struct user_key *untrimmed;
	size_t len_bytes;
	uint8_t bytes[];
};

/* Reads a file, or standard input for "-". The key is its bytes, less what an editor adds: a UTF-8
 * byte order mark, the CR of each CRLF, and final line ends. */
int user_key_read(const char *path, struct user_key **out, struct diag *diag);

/* Asks on the terminal that is standard input, with no echo, and with `confirm` asks twice. Returns
 * -ENOTTY, with no message, if there is none. */
int user_key_ask(const char *prompt, bool confirm, struct user_key **out, struct diag *diag);

void user_key_free(struct user_key *key);

#endif
