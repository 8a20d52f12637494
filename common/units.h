/* Sizes as people type and read them. */
#ifndef COMMON_UNITS_H
#define COMMON_UNITS_H

#include <stdint.h>

#include "common/diag.h"

/* Reads `4096`, `4G`, `4g`, `4GB`, `4 GiB` or `1.5T`. Every unit is a power of 1024, and a
 * fraction of a byte is dropped. `what` names the option in the message.
 * Returns -EINVAL, or -ERANGE above INT64_MAX. */
int units_parse_size(const char *what, const char *text, uint64_t *size_bytes, struct diag *diag);

struct units_text {
	char text[24];
};

/* For printf: units_size(n).text is `512 B`, `4 GiB` or `1.5 TiB`. */
struct units_text units_size(uint64_t size_bytes);

#endif
