/* The subcommands of `gpunvme`. Each gets its own name as argv[0], and returns the exit status. */
#ifndef TOOLS_COMMANDS_H
#define TOOLS_COMMANDS_H

#include <getopt.h>
#include <stdbool.h>

#define EXIT_USAGE 2
#define EXIT_DAMAGED 4 /* as in fsck(8) */

int command_cat(int argc, char **argv);
int command_stat(int argc, char **argv);
int command_info(int argc, char **argv);
int command_label(int argc, char **argv);
int command_top(int argc, char **argv);
int command_run(int argc, char **argv);
int command_bench(int argc, char **argv);
int command_scrub(int argc, char **argv);
int command_defrag(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_key(int argc, char **argv);
int command_umount(int argc, char **argv);
int command_bind(int argc, char **argv);
int command_unbind(int argc, char **argv);

/* Prints what `info` would, if `name` is a device of a volume, and returns whether it is. */
bool command_describe_device(const char *name, bool as_json);

/* Prints "gpunvme: ..." as one line, with control characters escaped. Returns `status`. */
__attribute__((format(printf, 2, 3))) int command_fail(int status, const char *format, ...);

/* As option_next(), but returns -1 once it has said what is wrong. */
int command_next_option(int argc, char **argv, const char *letters, const struct option *names);

/* A command line of options and one path. */
struct command_syntax {
	const struct option *options; /* --help is 'h' */
	const char *path_noun;        /* "file", say */
	/* Takes any other option, with `optarg`. Returns 0, or a status once it has said why. */
	int (*take)(int option, void *ctx);
};

/* If it leaves *path NULL, the command is over, with the status returned. */
int command_parse(int argc, char **argv, const struct command_syntax *syntax, void *ctx,
		  const char **path);

/* Takes the options of a command that has only --json. Returns -1 to go on, or else the status. */
int command_parse_json(int argc, char **argv, bool *as_json);

/* Opens a file or a directory, for ioctls. Returns -1 once it has said why not. */
int command_open(const char *path);

/* Prints the subcommand's usage, or for NULL every one's, and returns 0. */
int command_help(const char *name);

#endif
