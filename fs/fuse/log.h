/* The daemon's log: standard error at first, and syslog once it is in the background. */
#ifndef FS_FUSE_LOG_H
#define FS_FUSE_LOG_H

#include <syslog.h> /* the priorities */

/* One line, with control characters escaped. Any thread may call it. */
__attribute__((format(printf, 2, 3))) void log_line(int priority, const char *format, ...);

/* From now on lines go to syslog, libfuse's too, each after `source`, which must last. */
void log_to_syslog(const char *source);

#endif
