/* key.gpunvme, which `gpunvme key` runs: changes the key of an encrypted volume. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/option.h"
#include "fs/core/device_names.h"
#include "gpunvme.h"
#include "mkfs/new_key.h"

#define EXIT_USAGE 2

static const char help[] =
	"usage: gpunvme key change [--key-file OLD] [--new-key-file NEW] DEV...\n"
	"\n"
	"Changes the passphrase or key of an encrypted volume that is not mounted. No data is\n"
	"rewritten, and after a power cut either the old key or the new one opens it. Name every\n"
	"device of the volume, with spaces or commas between.\n"
	"\n"
	"      --key-file OLD      the present key; without it, the passphrase is asked for\n"
	"      --new-key-file NEW  the new one, likewise\n"
	"      --kdf-memory N, --kdf-passes N\n"
	"                          what trying a passphrase costs (default 256M and 3)\n"
	"  -h, --help              print this\n"
	"  -V, --version           print the version\n";

struct command {
	const char *key_file;
	struct new_key source;
	const char *print_only; /* the help or the version */
	struct device_names devices;
};

static int take_option(struct command *command, int option, struct diag *diag)
{
	if (option == 'M')
		return new_key_parse_memory(&command->source, optarg, diag);
	if (option == 'P')
		return new_key_parse_passes(&command->source, optarg, diag);
	if (option == 'k')
		command->key_file = optarg;
	else if (option == 'n')
		command->source.path = optarg;
	else
		command->print_only = option == 'h' ? help : "gpunvme " GNV_VERSION_STRING "\n";
	return 0;
}

static bool is_stdin(const char *path)
{
	return path && strcmp(path, "-") == 0;
}

static int parse(int argc, char **argv, struct command *command, struct diag *diag)
{
	static const struct option names[] = {
		{ "key-file", required_argument, NULL, 'k' },
		{ "new-key-file", required_argument, NULL, 'n' },
		{ "kdf-memory", required_argument, NULL, 'M' },
		{ "kdf-passes", required_argument, NULL, 'P' },
		{ "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },
		{ 0 },
	};
	int option, err = 0;

	while (!err && (option = option_next(argc, argv, ":hV", names, diag)))
		err = option < 0 ? option : take_option(command, option, diag);
	if (err || command->print_only)
		return err;
	if (optind == argc || strcmp(argv[optind], "change") != 0)
		return diag_set(diag, -EINVAL, "the only action is `change`; try --help");
	if (is_stdin(command->key_file) && is_stdin(command->source.path))
		return diag_set(diag, -EINVAL, "only one key can come from standard input");
	return device_names_parse(argv + optind + 1, argc - optind - 1, &command->devices, diag);
}

static int change(const struct command *command, const struct fs_devices *devices,
		  struct diag *diag)
{
	struct user_key *user = NULL;
	struct fs_key *key;
	int err = key_obtain(devices, command->key_file, "--key-file", &key, diag);

	if (!err && !key)
		err = diag_set(diag, -EINVAL, "%s: is not encrypted, so it has no key",
			       devices->devs[0]->name);
	err = err ?: new_key_get(&command->source, "--new-key-file", &user, diag);
	err = err
		      ?: key_rewrap(devices->devs, devices->count, key, user, command->source.cost,
				    diag);
	if (!err)
		printf("changed; the volume now opens only with the new key\n");
	user_key_free(user);
	key_free(key);
	return err;
}

static int fail(int status, const struct diag *diag)
{
	fprintf(stderr, "gpunvme key: %s\n", diag->text);
	return status;
}

int main(int argc, char **argv)
{
	struct command command = { 0 };
	struct fs_devices devices;
	struct diag diag;
	int err;

	if (parse(argc, argv, &command, &diag))
		return fail(EXIT_USAGE, &diag);
	if (command.print_only)
		return fputs(command.print_only, stdout) < 0;
	if (fs_devices_find(command.devices.names, command.devices.count, BLOCK_OPEN_WRITE,
			    &devices, &diag))
		return fail(EXIT_FAILURE, &diag);
	err = change(&command, &devices, &diag);
	fs_devices_close(&devices);
	return err ? fail(EXIT_FAILURE, &diag) : EXIT_SUCCESS;
}
