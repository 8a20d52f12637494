/* mkfs.gpunvme: the command line. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <uuid.h>

#include "common/option.h"
#include "common/units.h"
#include "gpunvme.h"
#include "mkfs/mkfs.h"
#include "mkfs/new_key.h"

static const char help[] =
	"usage: mkfs.gpunvme [-f] [-L LABEL] [--size N] [--stripe N] [--meta DEV]\n"
	"                    [--encrypt | --key-file FILE] DEV...\n"
	"\n"
	"Makes an empty gpunvme volume. DEV is an image file, a block device or a PCI address.\n"
	"File data is striped over all the DEVs. Sizes are written like 4G, 4GiB or 1.5T.\n"
	"\n"
	"  -f, --force        overwrite an existing file system or partition table\n"
	"  -L, --label LABEL  name the volume, in at most 63 bytes\n"
	"      --size N       the size of each DEV; creates or resizes an image\n"
	"      --stripe N     how much goes to one DEV before the next (default 512K)\n"
	"      --meta DEV     keep the metadata on this device of its own\n"
	"      --encrypt      encrypt the volume, and ask for its passphrase\n"
	"      --key-file FILE\n"
	"                     encrypt it with the passphrase or binary key in FILE; - is stdin\n"
	"      --cipher NAME  aes-256-xts (the default) or aes-128-xts\n"
	"      --kdf-memory N, --kdf-passes N\n"
	"                     what trying a passphrase costs (default 256M and 3)\n"
	"  -K, --no-discard   do not discard the devices' old contents\n"
	"  -q, --quiet        print nothing but errors\n"
	"  -h, --help         print this\n"
	"  -V, --version      print the version\n";

struct command {
	struct mkfs_request request;
	const char *print_only; /* the help or the version */
	bool quiet;

	const char *needs_key; /* an option that was given, and that means nothing without one */
	enum fs_cipher cipher;
	struct new_key source;
	struct fs_key *key;
};

static int make_key(void *ctx, const struct fs_key **key, struct diag *diag)
{
	struct command *command = ctx;
	struct user_key *user;
	int err = new_key_get(&command->source, "--key-file", &user, diag);

	if (err)
		return err;
	err = key_create(command->cipher, user, command->source.cost, &command->key, diag);
	user_key_free(user);
	*key = command->key;
	return err;
}

static int parse_cipher(const char *text, enum fs_cipher *cipher, struct diag *diag)
{
	for (*cipher = FS_CIPHER_AES_256_XTS; *cipher <= FS_CIPHER_AES_128_XTS; ++*cipher)
		if (strcasecmp(text, key_cipher_name(*cipher)) == 0)
			return 0;
	return diag_set(diag, -EINVAL, "--cipher: '%s' is neither aes-256-xts nor aes-128-xts",
			text);
}

static int parse_size(const char *option, const char *text, uint64_t *size_bytes, struct diag *diag)
{
	int err = units_parse_size(option, text, size_bytes, diag);

	if (!err && !*size_bytes)
		return diag_set(diag, -EINVAL, "%s: '%s' is too small", option, text);
	return err;
}

static int take_option(struct command *command, int option, struct diag *diag)
{
	struct mkfs_request *request = &command->request;

	switch (option) {
	case 's':
		return parse_size("--size", optarg, &request->size_bytes, diag);
	case 'S':
		return parse_size("--stripe", optarg, &request->stripe_bytes, diag);
	case 'm':
		if (request->meta)
			return diag_set(diag, -EINVAL,
					"--meta is given twice; a volume has one metadata device");
		request->meta = optarg;
		break;
	case 'k':
	case 'e':
		command->source.path = option == 'k' ? optarg : command->source.path;
		request->get_key = make_key;
		request->ctx = command;
		break;
	case 'c':
		command->needs_key = "--cipher";
		return parse_cipher(optarg, &command->cipher, diag);
	case 'M':
		command->needs_key = "--kdf-memory";
		return new_key_parse_memory(&command->source, optarg, diag);
	case 'P':
		command->needs_key = "--kdf-passes";
		return new_key_parse_passes(&command->source, optarg, diag);
	case 'L':
		request->label = optarg;
		break;
	case 'f':
		request->force = true;
		break;
	case 'K':
		request->no_discard = true;
		break;
	case 'q':
		command->quiet = true;
		break;
	default:
		command->print_only =
			option == 'h' ? help : "mkfs.gpunvme " GNV_VERSION_STRING "\n";
	}
	return 0;
}

static int parse(int argc, char **argv, struct command *command, struct diag *diag)
{
	static const struct option names[] = {
		{ "force", no_argument, NULL, 'f' },
		{ "label", required_argument, NULL, 'L' },
		{ "size", required_argument, NULL, 's' },
		{ "stripe", required_argument, NULL, 'S' },
		{ "meta", required_argument, NULL, 'm' },
		{ "encrypt", no_argument, NULL, 'e' },
		{ "key-file", required_argument, NULL, 'k' },
		{ "cipher", required_argument, NULL, 'c' },
		{ "kdf-memory", required_argument, NULL, 'M' },
		{ "kdf-passes", required_argument, NULL, 'P' },
		{ "no-discard", no_argument, NULL, 'K' },
		{ "quiet", no_argument, NULL, 'q' },
		{ "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },
		{ 0 },
	};
	int option, err = 0;

	while (!err && (option = option_next(argc, argv, ":fL:KqhV", names, diag)))
		err = option < 0 ? option : take_option(command, option, diag);
	if (!err && optind == argc && !command->print_only)
		err = diag_set(diag, -EINVAL, "name at least one device; try --help");
	if (!err && command->needs_key && !command->request.get_key)
		err = diag_set(diag, -EINVAL, "%s needs --encrypt or --key-file",
			       command->needs_key);
	/* mount.gpunvme takes such a word as a list, and one file of that name is no use to it. */
	for (int i = optind; i < argc && !err; i++)
		if (strchr(argv[i], ',') && access(argv[i], F_OK))
			err = diag_set(
				diag, -EINVAL,
				"%s: separate devices with spaces; for an image with a comma in its name, create the file first",
				argv[i]);
	command->request.members = (const char *const *)argv + optind;
	command->request.nmembers = (size_t)(argc - optind);
	return err;
}

static void describe(const struct command *command, const struct fs_info *info)
{
	const struct mkfs_request *request = &command->request;
	char uuid[UUID_STR_LEN];
	struct diag text;

	uuid_unparse_lower(info->uuid, uuid);
	printf("size:      %s\n", units_size(info->size_bytes).text);
	printf("uuid:      %s\n", uuid);
	if (*info->label)
		printf("label:     %s\n", diag_escape(text.text, sizeof(text.text), info->label));
	if (info->encrypted)
		printf("encrypted: %s\n", key_cipher_name(command->cipher));
	if (info->nmembers > 1)
		printf("stripe:    %s\n", units_size(info->stripe_bytes).text);
	for (size_t i = 0; i < request->nmembers; i++)
		printf("member:    %s\n",
		       diag_escape(text.text, sizeof(text.text), request->members[i]));
	if (request->meta)
		printf("metadata:  %s\n", diag_escape(text.text, sizeof(text.text), request->meta));
}

int main(int argc, char **argv)
{
	struct command command = { .cipher = FS_CIPHER_AES_256_XTS };
	struct fs_info info;
	struct diag diag;
	int err = parse(argc, argv, &command, &diag);

	if (!err && command.print_only) {
		fputs(command.print_only, stdout);
		return EXIT_SUCCESS;
	}
	signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes is then an error, and we clean up */
	if (!err)
		err = mkfs_make(&command.request, &info, &diag);
	key_free(command.key);
	if (err) {
		fprintf(stderr, "mkfs.gpunvme: %s\n", diag.text);
		return EXIT_FAILURE;
	}
	if (!command.quiet)
		describe(&command, &info);
	return EXIT_SUCCESS;
}
