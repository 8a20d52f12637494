/* Splits a command line's words into device names. */
#include "fs/core/device_names.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

int device_names_parse(char **words, int nwords, struct device_names *out, struct diag *diag)
{
	out->count = 0;
	if (!nwords)
		return diag_set(diag, -EINVAL, "name the volume's devices; try --help");
	for (int i = 0; i < nwords; i++) {
		const char *separators = access(words[i], F_OK) ? "," : "";

		for (char *word = words[i]; word;) {
			if (out->count == FS_MAX_DEVICES)
				return diag_set(diag, -EINVAL,
						"too many devices; a volume has at most %d",
						FS_MAX_DEVICES);
			out->names[out->count++] = strsep(&word, separators);
		}
	}
	return 0;
}
