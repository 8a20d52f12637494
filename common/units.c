/* Parses and prints sizes. */
#include "common/units.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static const char prefixes[] = "KMGTPE";

static const char *skip_blanks(const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

/* Returns the power of two that `text` names, or -1. */
static int parse_unit(const char *text)
{
	const char *prefix = *text ? strchr(prefixes, toupper((unsigned char)*text)) : NULL;

	if (prefix && tolower((unsigned char)*++text) == 'i')
		text++;
	if (tolower((unsigned char)*text) == 'b')
		text++;
	if (*skip_blanks(text))
		return -1;
	return prefix ? 10 * (int)(prefix - prefixes + 1) : 0;
}

int units_parse_size(const char *what, const char *text, uint64_t *size_bytes, struct diag *diag)
{
	const char *at = skip_blanks(text);
	unsigned __int128 whole = 0, fraction = 0, scale = 1;
	bool has_digits = false;
	int shift;

	for (; isdigit((unsigned char)*at); at++, has_digits = true)
		if (whole <= INT64_MAX)
			whole = whole * 10 + (unsigned)(*at - '0');
	if (*at == '.')
		for (at++; isdigit((unsigned char)*at); at++, has_digits = true)
			if (scale < UINT64_MAX / 10) {
				fraction = fraction * 10 + (unsigned)(*at - '0');
				scale *= 10;
			}
	shift = parse_unit(skip_blanks(at));
	/* `1.024` with no unit is more likely a thousands separator than a fraction of a byte. */
	if (!has_digits || shift < 0 || (scale > 1 && !shift))
		return diag_set(diag, -EINVAL,
				"%s: '%s' is not a size; write it like 4096, 512M, 4GiB or 1.5T",
				what, text);
	whole = (whole << shift) + (fraction << shift) / scale;
	if (whole > INT64_MAX)
		return diag_set(diag, -ERANGE, "%s: '%s' is too large; a size is less than 8 EiB",
				what, text);
	*size_bytes = (uint64_t)whole;
	return 0;
}

struct units_text units_size(uint64_t size_bytes)
{
	struct units_text out;
	int power = 0;

	while (power < 6 && size_bytes >> 10 * (power + 1))
		power++;
	if (power)
		snprintf(out.text, sizeof(out.text), "%.4g %ciB",
			 (double)size_bytes / (double)(UINT64_C(1) << 10 * power),
			 prefixes[power - 1]);
	else
		snprintf(out.text, sizeof(out.text), "%u B", (unsigned)size_bytes);
	return out;
}
