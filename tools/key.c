/* gpunvme key: hands over to the program that has the file system in it. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "driver/util.h"
#include "tools/commands.h"

#define PROGRAM "key.gpunvme"

int command_key(int argc, char **argv)
{
	static const char *const places[] = { "", "/../sbin" };
	char self[PATH_MAX], path[2 * PATH_MAX];
	const char *folder;

	(void)argc;
	if (!realpath("/proc/self/exe", self))
		return command_fail(EXIT_FAILURE, "key: cannot find this program's folder: %m");
	folder = dirname(self);
	for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
		snprintf(path, sizeof(path), "%s%s/" PROGRAM, folder, places[i]);
		argv[0] = path;
		execv(path, argv);
		if (errno != ENOENT)
			return command_fail(EXIT_FAILURE, "key: cannot run %s: %m", path);
	}
	return command_fail(
		EXIT_FAILURE,
		"key: " PROGRAM " is neither in %s nor in ../sbin; install gpunvme again", folder);
}
