/* What the environment sets. It is read each time that a file is opened. */
#ifndef GPU_SETTINGS_H
#define GPU_SETTINGS_H

#include <stdint.h>

/* Best first. */
enum path {
	PATH_DIRECT,
	PATH_RELAY,
	PATH_PROXY,
	PATH_LOCAL,
};

struct settings {
	enum path best_path; /* GPUNVME_PATH */
	uint32_t timeout_ms; /* GPUNVME_TIMEOUT_MS */
	uint32_t nbuffers;   /* GPUNVME_BUFFERS: of 512 KiB, for staging host calls */
};

int settings_read(struct settings *settings);
const char *path_name(enum path path);

#endif
