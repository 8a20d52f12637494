/* gpunvme run: starts a program with the drop-in cuFile library preloaded. */
#include <dlfcn.h>
#include <errno.h>
#include <getopt.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util.h"
#include "gpunvme.h"
#include "tools/commands.h"

/* As env(1) has them. */
#define EXIT_NOT_STARTED 125
#define EXIT_NOT_RUNNABLE 126
#define EXIT_NOT_FOUND 127

/* Looks beside the libgpunvme that is loaded: as installed, and then as built. */
static int find_folder(char folder[PATH_MAX])
{
	static const char *const places[] = { "gpunvme/cufile", "cufile" };
	char library[PATH_MAX], path[PATH_MAX + 64];
	const char *parent;
	Dl_info info;

	if (!dladdr(gnv_version(), &info) || !realpath(info.dli_fname, library))
		return command_fail(EXIT_NOT_STARTED, "run: cannot tell where libgpunvme is");
	parent = dirname(library);
	for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
		snprintf(path, sizeof(path), "%s/%s/libcufile-alias.so", parent, places[i]);
		if (!access(path, R_OK) && realpath(dirname(path), folder))
			return 0;
	}
	return command_fail(EXIT_NOT_STARTED, "run: %s/%s is missing; install gpunvme again",
			    parent, places[0]);
}

/* An empty element would mean the current folder. */
static int join(const char *name, const char *first, const char *last)
{
	char *value;
	int err;

	first = first ? first : "";
	last = last ? last : "";
	if (asprintf(&value, "%s%s%s", first, *first && *last ? ":" : "", last) < 0)
		return -1;
	err = setenv(name, value, 1);
	free(value);
	return err;
}

/* A preloaded library wins over any RPATH. It goes last, since some, such as ASan's, must be first.
 * LD_PRELOAD cannot hold a space, so from such a folder they go by name. */
static int set_variables(const char *folder)
{
	const char *prefix = strchr(folder, ' ') ? "" : folder, *slash = *prefix ? "/" : "";
	char libraries[2 * PATH_MAX + 64];

	if (strpbrk(folder, ":;"))
		return command_fail(EXIT_NOT_STARTED,
				    "run: %s: the loader cannot take ':' or ';' in a path; install "
				    "gpunvme elsewhere",
				    folder);
	snprintf(libraries, sizeof(libraries), "%s%slibcufile.so.0:%s%slibcufile-alias.so", prefix,
		 slash, prefix, slash);
	/* KvikIO makes no stream call unless cuFile's settings exist. Ours reads none. */
	if (setenv("CUFILE_ENV_PATH_JSON", "/dev/null", 0) ||
	    join("LD_LIBRARY_PATH", folder, getenv("LD_LIBRARY_PATH")) ||
	    join("LD_PRELOAD", getenv("LD_PRELOAD"), libraries))
		return command_fail(EXIT_NOT_STARTED, "run: %m");
	return 0;
}

int command_run(int argc, char **argv)
{
	static const struct option options[] = { { "help", no_argument, NULL, 'h' }, { 0 } };
	int status, option = command_next_option(argc, argv, "+:h", options);
	char folder[PATH_MAX] = "";

	if (option)
		return option == 'h' ? command_help(*argv) : EXIT_USAGE;
	if (optind == argc)
		return command_fail(EXIT_USAGE, "run: name a program; see `gpunvme run --help`");
	status = find_folder(folder) ?: set_variables(folder);
	if (status)
		return status;
	execvp(argv[optind], argv + optind);
	return command_fail(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_NOT_RUNNABLE, "run: %s: %m",
			    argv[optind]);
}
