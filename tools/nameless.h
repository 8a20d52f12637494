/* A scratch file that has no name, so that nothing is left however the command ends. */
#ifndef TOOLS_NAMELESS_H
#define TOOLS_NAMELESS_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Like open(2), returns a descriptor, or -1 with errno set. */
static inline int nameless_open(const char *folder)
{
	char path[PATH_MAX];
	int fd;

	if (snprintf(path, sizeof(path), "%s/.gpunvme-XXXXXX", folder) >= PATH_MAX) {
		errno = ENAMETOOLONG;
		return -1;
	}
	fd = mkostemp(path, O_CLOEXEC);
	if (fd >= 0)
		unlink(path);
	return fd;
}

#endif
