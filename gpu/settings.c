/* Reads the library's environment variables. */
#include "gpu/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

#include "gpu/error.h"
#include "gpunvme/queue.h"

const char *path_name(enum path path)
{
	static const char *const names[] = { "direct", "relay", "proxy", "local" };

	return names[path];
}

static int read_number(const char *name, uint32_t most, uint32_t *value)
{
	const char *text = secure_getenv(name);
	long long number;
	char *end;

	if (!text || !*text)
		return 0;
	number = strtoll(text, &end, 10);
	if (*end || number < 1 || number > most)
		return fail(-EINVAL, "%s: '%s' is not a whole number from 1 to %u", name, text,
			    most);
	*value = (uint32_t)number;
	return 0;
}

static int read_path(enum path *path)
{
	const char *text = secure_getenv("GPUNVME_PATH");

	if (!text || !*text)
		return 0;
	for (*path = PATH_DIRECT; *path <= PATH_LOCAL; ++*path)
		if (!strcasecmp(text, path_name(*path)))
			return 0;
	return fail(-EINVAL, "GPUNVME_PATH: '%s' is not direct, relay, proxy or local", text);
}

int settings_read(struct settings *settings)
{
	int err;

	*settings =
		(struct settings){ PATH_DIRECT, .timeout_ms = 30000, .nbuffers = GNV_MAX_BUFFERS };
	err = read_path(&settings->best_path);
	if (!err)
		err = read_number("GPUNVME_TIMEOUT_MS", INT32_MAX, &settings->timeout_ms);
	if (!err)
		err = read_number("GPUNVME_BUFFERS", GNV_MAX_BUFFERS, &settings->nbuffers);
	return err;
}
