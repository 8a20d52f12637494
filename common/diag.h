/* Messages for people, carried beside an error code. */
#ifndef COMMON_DIAG_H
#define COMMON_DIAG_H

#include <stddef.h>

/* One line that names the object, the cause and the fix. The program adds its own name. */
struct diag {
	char text[1024];
};

/* Sets the message and returns `err`. `diag` may be NULL, and its text may be an argument.
 * Control characters become \xNN, so a file's name cannot forge a line or drive a terminal. */
__attribute__((format(printf, 2, 3))) void diag_format(struct diag *diag, const char *format, ...);
#define diag_set(diag, err, ...)                                                                   \
	__extension__({                                                                            \
		int diag_err_ = (err);                                                             \
		diag_format(diag, __VA_ARGS__);                                                    \
		diag_err_;                                                                         \
	})

/* Copies `text` with the same escapes, cut to fit. Returns `out`. */
char *diag_escape(char *out, size_t out_bytes, const char *text);

#endif
