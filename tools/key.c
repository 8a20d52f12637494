/* gpunvme key: hands over to key.gpunvme, which lies beside this program. */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tools/commands.h"

#define PROGRAM "key.gpunvme"

int command_key(int argc, char **argv)
{
	char self[PATH_MAX], path[PATH_MAX + sizeof(PROGRAM)];

	(void)argc;
	if (!realpath("/proc/self/exe", self))
		return command_fail(EXIT_FAILURE, "key: cannot find this program's folder: %m");
	snprintf(path, sizeof(path), "%s/" PROGRAM, dirname(self));
	argv[0] = path;
	execv(path, argv);
	return command_fail(EXIT_FAILURE, "key: cannot run %s: %m; install gpunvme again", path);
}
