/* The options of a command line, with the same complaints in every program. */
#ifndef COMMON_OPTION_H
#define COMMON_OPTION_H

#include <getopt.h>

#include "common/diag.h"

/* As getopt_long(), whose `letters` must start with ':' or "+:". Returns the option, 0 after the
 * last, or -EINVAL for one that is unknown or lacks its value. */
int option_next(int argc, char **argv, const char *letters, const struct option *names,
		struct diag *diag);

#endif
