/* Formats messages for people. */
#include "common/diag.h"

#include <stdarg.h>
#include <stdio.h>

char *diag_escape(char *out, size_t out_bytes, const char *text)
{
	size_t used = 0;

	for (; *text; text++) {
		unsigned char c = (unsigned char)*text;
		size_t len = c < 0x20 || c == 0x7f ? 4 : 1;

		if (used + len >= out_bytes)
			break;
		if (len == 1)
			out[used] = *text;
		else
			snprintf(out + used, len + 1, "\\x%02x", c);
		used += len;
	}
	out[used] = '\0';
	return out;
}

void diag_format(struct diag *diag, const char *format, ...)
{
	char raw[sizeof(diag->text)];
	va_list args;

	if (!diag)
		return;
	va_start(args, format);
	vsnprintf(raw, sizeof(raw), format, args);
	va_end(args);
	diag_escape(diag->text, sizeof(diag->text), raw);
}
