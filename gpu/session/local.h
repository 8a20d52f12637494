/* The `local` path: a software controller in this process, reading the file's own descriptor. */
#ifndef GPU_SESSION_LOCAL_H
#define GPU_SESSION_LOCAL_H

#include "gpu/session/session.h"

int local_open(const struct settings *settings, struct session **out);

/* Turns O_DIRECT on if it may, and returns whether it is on. */
bool local_go_direct(struct source *source);

#endif
