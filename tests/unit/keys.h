/* Keys for tests, which cost nothing to try. */
#ifndef TESTS_UNIT_KEYS_H
#define TESTS_UNIT_KEYS_H

#include "fs/core/volume/key.h"

#define KEYS_CHEAP ((struct key_cost){ KEY_MIN_MEMORY_BYTES, 1 })

/* For secret_free() and key_free(). Both abort if they fail. */
struct user_key *keys_passphrase(const char *text);
struct fs_key *keys_create(enum fs_cipher cipher, const char *passphrase);

/* The key for a test's volumes, which lasts: NULL, unless $GPUNVME_TEST_ENCRYPTED is set. */
const struct fs_key *keys_for_volume(void);

/* For a test that reads or forges the bytes on a device: its volumes are never encrypted. */
void keys_stay_plain(void);

#endif
