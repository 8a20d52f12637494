/* The command line of gpunvme: its subcommands, their options, and how they report a failure. */
#include <fcntl.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/diag.h"
#include "common/option.h"
#include "common/util.h"
#include "gpunvme.h"
#include "tools/commands.h"

#define UMOUNT_FAILED 32

static const struct command {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *arguments;
	const char *summary;
} commands[] = {
	{ "cat", command_cat, "[--offset N] [--length N] FILE",
	  "read a file through a queue pair, to standard output" },
	{ "stat", command_stat, "[--json | --prometheus] FILE|MOUNT",
	  "show a file's path and extents, the settings in force, and what clients have done" },
	{ "info", command_info, "[--json | --udev] DEV...",
	  "say what a device is: its volume's label, UUID, size and use, and who has it mounted" },
	{ "label", command_label, "LABEL MOUNT|DEV...", "change a volume's label, mounted or not" },
	{ "top", command_top, "[--interval SECONDS] [--count N] [--json] FILE|MOUNT",
	  "show what clients are doing, for each device and queue" },
	{ "run", command_run, "COMMAND [ARGUMENT...]",
	  "start a program with the drop-in cuFile library in place of NVIDIA's" },
	{ "bench", command_bench,
	  "[--size N] [--memory N] [--only WORK] [--threads N] [--buffer] [--seed N] [--json] "
	  "FOLDER|FILE",
	  "time the library on a scratch file in FOLDER, or on FILE, which is only read if it exists" },
	{ "scrub", command_scrub, "[--json] MOUNT|FILE",
	  "check every checksum of a mounted volume, or of one file, and name what is damaged" },
	{ "defrag", command_defrag, "[--json] FILE...",
	  "make files contiguous again after scattered writes, while they are in use" },
	{ "umount", command_umount, "[--lazy] [--force] MOUNT",
	  "unmount a volume, wait for its last commit, and say if that failed" },
	{ "doctor", command_doctor, "[--json] [PATH]",
	  "check what the direct path needs, and verify a read of PATH, a file or a folder" },
	{ "key", command_key, "change [--key-file OLD] [--new-key-file NEW] DEV...",
	  "change the passphrase or key of an encrypted volume that is not mounted" },
	{ "bind", command_bind, "[--owner USER] ADDRESS...",
	  "move idle NVMe controllers to vfio-pci; --owner lets USER format and mount them" },
	{ "unbind", command_unbind, "ADDRESS...",
	  "give idle NVMe controllers back to the kernel's driver" },
};

int command_fail(int status, const char *format, ...)
{
	struct diag raw, escaped;
	va_list args;

	va_start(args, format);
	vsnprintf(raw.text, sizeof(raw.text), format, args);
	va_end(args);
	fprintf(stderr, "gpunvme: %s\n", diag_escape(escaped.text, sizeof(escaped.text), raw.text));
	return status;
}

int command_next_option(int argc, char **argv, const char *letters, const struct option *names)
{
	struct diag diag;
	int option = option_next(argc, argv, letters, names, &diag);

	return option < 0 ? command_fail(-1, "%s: %s", *argv, diag.text) : option;
}

int command_parse(int argc, char **argv, const struct command_syntax *syntax, void *ctx,
		  const char **path)
{
	int option, status;

	*path = NULL;
	while ((option = command_next_option(argc, argv, ":h", syntax->options))) {
		if (option < 0)
			return EXIT_USAGE;
		if (option == 'h')
			return command_help(*argv);
		status = syntax->take(option, ctx);
		if (status)
			return status;
	}
	if (optind != argc - 1)
		return command_fail(EXIT_USAGE, "%s: name one %s; see `gpunvme %s --help`", *argv,
				    syntax->path_noun, *argv);
	*path = argv[optind];
	return 0;
}

int command_parse_json(int argc, char **argv, bool *as_json)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	int option;

	*as_json = false;
	while ((option = command_next_option(argc, argv, ":h", options)) == 'j')
		*as_json = true;
	return !option ? -1 : option < 0 ? EXIT_USAGE : command_help(*argv);
}

int command_open(const char *path)
{
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

	return fd < 0 ? command_fail(-1, "%s: %m", path) : fd;
}

int command_help(const char *name)
{
	for (const struct command *command = commands; command < commands + ARRAY_SIZE(commands);
	     command++)
		if (!name || !strcmp(name, command->name))
			printf("usage: gpunvme %s %s\n         %s\n", command->name,
			       command->arguments, command->summary);
	return 0;
}

static int print_version(void)
{
	return printf("gpunvme %s\n", gnv_version()) < 0;
}

static bool asks_for_version(const char *word)
{
	return !strcmp(word, "--version") || !strcmp(word, "-V");
}

static int run(int argc, char **argv)
{
	if (argc < 1)
		return command_fail(EXIT_USAGE, "name a command; see `gpunvme --help`");
	if (!strcmp(*argv, "--help") || !strcmp(*argv, "-h") || !strcmp(*argv, "help"))
		return command_help(NULL);
	if (asks_for_version(*argv))
		return print_version();
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (!strcmp(*argv, commands[i].name))
			return argc > 1 && asks_for_version(argv[1]) ? print_version()
								     : commands[i].run(argc, argv);
	return command_fail(EXIT_USAGE, "unknown command '%s'; see `gpunvme --help`", *argv);
}

int main(int argc, char **argv)
{
	int status;

	/* Under the name umount.TYPE, this is umount(8)'s helper, and has its exit statuses. */
	if (argc && !strncmp(basename(*argv), "umount.", strlen("umount."))) {
		*argv = "umount";
		status = run(argc, argv);
		status = status == EXIT_FAILURE ? UMOUNT_FAILED : !!status;
	} else {
		status = run(argc - 1, argv + 1);
	}
	if (fflush(stdout) || ferror(stdout))
		return command_fail(status ? status : EXIT_FAILURE, "standard output: %m");
	return status;
}
