/* Writes the daemon's log. */
#include "fs/fuse/log.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "common/diag.h"
#include "fs/fuse/libfuse.h"

static const char *_Atomic syslog_source;

__attribute__((format(printf, 2, 0))) static void write_line(int priority, const char *format,
							     va_list args)
{
	const char *source = syslog_source;
	struct diag raw, line;
	size_t len;

	vsnprintf(raw.text, sizeof(raw.text), format, args);
	len = strlen(raw.text);
	if (len && raw.text[len - 1] == '\n')
		raw.text[len - 1] = '\0';
	if (source) {
		diag_format(&line, "%.200s: %s", source, raw.text);
		syslog(priority, "%s", line.text);
	} else {
		diag_format(&line, "%s", raw.text);
		fprintf(stderr, "mount.gpunvme: %s\n", line.text);
	}
}

void log_line(int priority, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	write_line(priority, format, args);
	va_end(args);
}

/* libfuse numbers its levels as syslog does. */
__attribute__((format(printf, 2, 0))) static void
write_libfuse_line(enum fuse_log_level level, const char *format, va_list args)
{
	write_line((int)level, format, args);
}

void log_to_syslog(const char *source)
{
	openlog("mount.gpunvme", LOG_PID, LOG_DAEMON);
	fuse_set_log_func(write_libfuse_line);
	syslog_source = source;
}
