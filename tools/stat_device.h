/* gpunvme stat, of one of a volume's devices. */
#ifndef TOOLS_STAT_DEVICE_H
#define TOOLS_STAT_DEVICE_H

#include <stdbool.h>

/* Returns false, having printed nothing, unless `fd` is a block device or an image. */
bool stat_device(const char *path, int fd, bool as_json, int *status);

/* Returns the exit status. */
int stat_controller(const char *address, bool as_json);

#endif
