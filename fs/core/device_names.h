/* A volume's devices, as a command line names them. */
#ifndef FS_CORE_DEVICE_NAMES_H
#define FS_CORE_DEVICE_NAMES_H

#include "fs/core/fs.h"

struct device_names {
	const char *names[FS_MAX_DEVICES];
	size_t count;
};

/* A comma separates names, unless the whole word names a file. Cuts the words up in place. */
int device_names_parse(char **words, int nwords, struct device_names *out, struct diag *diag);

#endif
