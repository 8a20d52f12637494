/* Takes the next option, and names a bad one as it was typed. */
#include "common/option.h"

#include <errno.h>
#include <string.h>

int option_next(int argc, char **argv, const char *letters, const struct option *names,
		struct diag *diag)
{
	int start = optind, option = getopt_long(argc, argv, letters, names, NULL);
	const char *word = argv[optind - 1];

	if (option == ':')
		return diag_set(diag, -EINVAL, "%s needs a value; try --help", word);
	if (option != '?')
		return option < 0 ? 0 : option;
	/* Within a group such as -xf, optind stays, and `word` is the one before. */
	if (optind > start && strncmp(word, "--", 2) == 0)
		return diag_set(diag, -EINVAL, "%s: unknown option; try --help", word);
	return diag_set(diag, -EINVAL, "-%c: unknown option; try --help", optopt);
}
