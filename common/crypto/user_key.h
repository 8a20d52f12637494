/* What a user unlocks a volume with: a passphrase, or a binary key. */
#ifndef COMMON_CRYPTO_USER_KEY_H
#define COMMON_CRYPTO_USER_KEY_H

#include <stdbool.h>
#include <stdint.h>

#include "common/diag.h"

#define USER_KEY_MAX_BYTES (1U << 20)

/* From secret_alloc(), for secret_free(). It is never empty. */
struct user_key {
	size_t len_bytes;
	bool is_text;
	uint8_t bytes[];
};

/* Reads a file, or standard input for "-". Text is a passphrase, and loses what an editor adds: a
 * byte order mark, the CR of a CRLF, and final newlines. Anything else is taken as it is. */
int user_key_read(const char *path, struct user_key **out, struct diag *diag);

/* Asks on the terminal that is standard input, with no echo, and with `confirm` asks twice. Returns
 * -ENOTTY, with no message, if there is none. */
int user_key_ask(const char *prompt, bool confirm, struct user_key **out, struct diag *diag);

#endif
