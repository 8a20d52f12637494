/* Gets a new passphrase or key, and what stretching it is to cost, for mkfs and a change of key. */
#include "mkfs/new_key.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/units.h"

int new_key_parse_memory(struct new_key *source, const char *text, struct diag *diag)
{
	uint64_t *bytes = &source->cost.memory_bytes;
	int err = units_parse_size("--kdf-memory", text, bytes, diag);

	if (err || (*bytes >= KEY_MIN_MEMORY_BYTES && *bytes <= KEY_MAX_MEMORY_BYTES))
		return err;
	return diag_set(diag, -EINVAL, "--kdf-memory: '%s' is not from %s to %s", text,
			units_size(KEY_MIN_MEMORY_BYTES).text,
			units_size(KEY_MAX_MEMORY_BYTES).text);
}

int new_key_parse_passes(struct new_key *source, const char *text, struct diag *diag)
{
	unsigned long passes = strtoul(text, NULL, 10);

	if (text[strspn(text, "0123456789")] || !passes || passes > KEY_MAX_PASSES)
		return diag_set(diag, -EINVAL, "--kdf-passes: '%s' is not a number from 1 to %d",
				text, KEY_MAX_PASSES);
	source->cost.passes = passes;
	return 0;
}

int new_key_get(const struct new_key *source, const char *option, struct user_key **out,
		struct diag *diag)
{
	int err;

	if (source->path && !(strcmp(source->path, "-") == 0 && isatty(STDIN_FILENO)))
		return user_key_read(source->path, out, diag);
	err = user_key_ask("New passphrase: ", true, out, diag);
	if (err != -ENOTTY)
		return err;
	return diag_set(diag, -ENOKEY,
			"there is no terminal to ask for a new passphrase on; use %s FILE, or "
			"%s - for standard input",
			option, option);
}
