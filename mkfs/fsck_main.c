/* fsck.gpunvme: the command line. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/option.h"
#include "common/progress.h"
#include "common/units.h"
#include "fs/core/device_names.h"
#include "fs/core/volume/key.h"
#include "gpunvme.h"
#include "mkfs/fsck/fsck.h"
#include "mkfs/mkfs_signatures.h"

/* As in fsck(8). */
enum {
	EXIT_CLEAN = 0,
	EXIT_REPAIRED = 1,
	EXIT_UNREPAIRED = 4,
	EXIT_CANNOT_RUN = 8,
	EXIT_USAGE = 16,
	EXIT_CANCELLED = 32,
};

static const char help[] =
	"usage: fsck.gpunvme [-n|-y] [--data] [--key-file FILE] DEV...\n"
	"\n"
	"Checks a gpunvme volume that is not mounted. DEV is an image file, a block device or a PCI\n"
	"address. Name every device of the volume, in any order, with spaces or commas between.\n"
	"\n"
	"  -n                         change nothing (the default)\n"
	"  -y                         repair; what may be incomplete goes to /lost+found\n"
	"      --data                 also read all file data, and name the files that are damaged\n"
	"      --recompute-checksums  with -y: accept data that fails its checksum as it is\n"
	"      --take-over            with -y: declare a writer that cannot be asked to be dead\n"
	"      --accept-members       go on with an older copy of a member; -y adopts it\n"
	"      --size N               the size that a device had, if it has lost its first MiB\n"
	"                             and is larger than its part of the volume\n"
	"      --key-file FILE        the key of an encrypted volume; without it, fsck asks\n"
	"  -a, -p                     for fsck(8): pass over a volume whose key is not given\n"
	"  -f                         accepted for fsck(8), and ignored\n"
	"  -h, --help                 print this\n"
	"  -V, --version              print the version\n"
	"\n"
	"Exit status: 0 clean, 1 repaired, 4 problems remain, 8 could not check, 16 bad usage,\n"
	"32 cancelled.\n";

struct command {
	struct fsck_options options;
	bool no_changes;
	bool at_boot;
	const char *key_file;
	const char *size;
	uint64_t size_bytes;
	const char *print_only; /* the help or the version */
	struct device_names devices;
};

static void take_option(struct command *command, int option)
{
	switch (option) {
	case 'n':
		command->no_changes = true;
		break;
	case 'a':
	case 'p':
		command->at_boot = true;
		break;
	case 'y':
		command->options.repair = true;
		break;
	case 'c':
		command->options.recompute_checksums = command->options.data = true;
		break;
	case 'd':
		command->options.data = true;
		break;
	case 't':
		command->options.take_over = true;
		break;
	case 'm':
		command->options.accept_members = true;
		break;
	case 'k':
		command->key_file = optarg;
		break;
	case 's':
		command->size = optarg;
		break;
	case 'h':
		command->print_only = help;
		break;
	case 'V':
		command->print_only = "fsck.gpunvme " GNV_VERSION_STRING "\n";
		break;
	default: /* -f */
		break;
	}
}

static int parse(int argc, char **argv, struct command *command, struct diag *diag)
{
	static const struct option names[] = {
		{ "data", no_argument, NULL, 'd' },
		{ "recompute-checksums", no_argument, NULL, 'c' },
		{ "take-over", no_argument, NULL, 't' },
		{ "accept-members", no_argument, NULL, 'm' },
		{ "key-file", required_argument, NULL, 'k' },
		{ "size", required_argument, NULL, 's' },
		{ "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },
		{ 0 },
	};
	int option;

	while ((option = option_next(argc, argv, ":nyapfhV", names, diag)) > 0)
		take_option(command, option);
	if (option < 0 || command->print_only)
		return option;
	if (command->no_changes && command->options.repair)
		return diag_set(diag, -EINVAL, "-n and -y contradict each other; give one");
	if (command->options.recompute_checksums && !command->options.repair)
		return diag_set(diag, -EINVAL, "--recompute-checksums changes the volume; add -y");
	if (command->options.take_over && !command->options.repair)
		return diag_set(diag, -EINVAL, "--take-over changes the volume; add -y");
	if (command->size && units_parse_size("--size", command->size, &command->size_bytes, diag))
		return -EINVAL;
	return device_names_parse(argv + optind, argc - optind, &command->devices, diag);
}

static void show_progress(void *progress, const char *stage, uint64_t done, uint64_t total)
{
	progress_show(progress, stage, done, total);
}

static void show_line(void *ctx, const char *line)
{
	progress_clear(ctx);
	puts(line);
	fflush(stdout);
}

static const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

static int conclude(const struct command *command, const struct fsck_result *result)
{
	struct diag name;

	printf("%s: ", diag_escape(name.text, sizeof(name.text), command->devices.names[0]));
	if (!result->nfound)
		printf("clean");
	else
		printf("%" PRIu64 " problem%s", result->nfound, plural(result->nfound));
	if (result->nfound && command->options.repair)
		printf(", %" PRIu64 " left after repair", result->nleft);
	printf("; %" PRIu64 " inode%s, %s used", result->ninodes, plural(result->ninodes),
	       units_size(result->used_bytes).text);
	if (command->options.data)
		printf(", %s of data read", units_size(result->verified_bytes).text);
	putchar('\n');
	if (result->nleft > result->ndamaged_files && !command->options.repair)
		puts("Run fsck.gpunvme -y to repair the volume.");
	if (result->ndamaged_files)
		puts("Restore or delete the damaged files. If their data is known to be right, "
		     "run fsck.gpunvme -y --recompute-checksums.");
	if (result->nleft)
		return EXIT_UNREPAIRED;
	return result->nfound ? EXIT_REPAIRED : EXIT_CLEAN;
}

/* Stopping anywhere is as safe as a power cut. */
static void cancel(int signal_number)
{
	(void)signal_number;
	_exit(EXIT_CANCELLED);
}

/* The copy of a header is looked for at its device's end, so end the device where it used to. */
static void apply_size(const struct fs_devices *devices, uint64_t size_bytes)
{
	for (unsigned i = 0; i < devices->count && size_bytes; i++) {
		struct block_dev *dev = devices->devs[i];

		if (size_bytes < dev->size_bytes && !fs_has_label(dev))
			dev->size_bytes = size_bytes;
	}
}

/* Whatever was formatted over a volume may have left its tail, and a repair would ruin that. */
static int check_not_replaced(const struct fs_devices *devices, struct diag *diag)
{
	char kind[64];

	for (unsigned i = 0; i < devices->count; i++)
		if (fs_probe(devices->devs[i], NULL) == -EUCLEAN &&
		    signatures_find(devices->devs[i], kind, sizeof(kind)) > 0)
			return diag_set(diag, -EMEDIUMTYPE,
					"%s: now holds %s, over what was a gpunvme volume; to give "
					"that up and repair the volume, run wipefs -a first",
					devices->devs[i]->name, kind);
	return 0;
}

static int run(struct command *command, struct fsck_result *result, struct diag *diag)
{
	struct fsck_options options = command->options;
	struct progress progress = { 0 };
	struct fs_devices devices;
	struct fs_key *key = NULL;
	int err = fs_devices_find(command->devices.names, command->devices.count,
				  options.repair ? BLOCK_OPEN_WRITE : 0, &devices, diag);

	if (err)
		return err;
	options.say = show_line;
	options.progress = show_progress;
	options.ctx = &progress;
	apply_size(&devices, command->size_bytes);
	err = check_not_replaced(&devices, diag)
		      ?: key_obtain(&devices, command->key_file, "--key-file", &key, diag);
	options.key = key;
	err = err ?: fsck_run(devices.devs, devices.count, &options, result, diag);
	key_free(key);
	progress_clear(&progress);
	fs_devices_close(&devices);
	return err;
}

int main(int argc, char **argv)
{
	struct command command = { 0 };
	struct fsck_result result;
	struct diag diag;
	int err;

	if (parse(argc, argv, &command, &diag)) {
		fprintf(stderr, "fsck.gpunvme: %s\n", diag.text);
		return EXIT_USAGE;
	}
	if (command.print_only) {
		fputs(command.print_only, stdout);
		return EXIT_CLEAN;
	}
	signal(SIGINT, cancel);
	signal(SIGTERM, cancel);
	err = run(&command, &result, &diag);
	if (!err)
		return conclude(&command, &result);
	/* fsck(8) cannot pass on fstab's key_file=, and a failure here may stop the boot. */
	if (err == -ENOKEY && command.at_boot && !command.key_file) {
		printf("not checked: %s\n", diag.text);
		return EXIT_CLEAN;
	}
	fprintf(stderr, "fsck.gpunvme: %s\n", diag.text);
	if (err == -ECANCELED)
		return EXIT_CANCELLED;
	return err == -EUCLEAN ? EXIT_UNREPAIRED : EXIT_CANNOT_RUN;
}
