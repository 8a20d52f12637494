/* Parses the command line, as people type it and as mount(8) passes it to a helper. */
#include "fs/fuse/options.h"

#include <errno.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/option.h"
#include "common/units.h"
#include "common/util.h"

#define MAX_COMMIT_S 86400
#define MAX_OPTION_LISTS 64
#define FIELD(name) offsetof(struct options, name)

const char options_help[] =
	"usage: mount.gpunvme DEV[,DEV...] DIR [--foreground] [-o OPTIONS]\n"
	"\n"
	"Mounts a gpunvme volume on DIR, and returns once it is mounted. DEV is an image file,\n"
	"a block device or a PCI address. Name every device of the volume, in any order.\n"
	"\n"
	"  --foreground        stay until unmounted, and log to standard error, not syslog\n"
	"  -r, -w              the same as -o ro, -o rw\n"
	"  -f                  check the arguments and the volume, but do not mount\n"
	"  -N NAMESPACE        mount in the mount namespace of that process ID or file\n"
	"  -s                  pass over unknown mount options\n"
	"  -v                  say what was mounted\n"
	"  -h, --help          print this\n"
	"  -V, --version       print the version\n"
	"\n"
	"OPTIONS, separated by commas:\n"
	"  ro                  never write to the devices\n"
	"  allow_other         let other users in, subject to the files' permissions\n"
	"  commit=SECONDS      how long a change may wait to become durable (default 5,\n"
	"                      and 0.1 once the volume is quiet)\n"
	"  cache=SIZE          the daemon's memory for caches and buffers (default 256M)\n"
	"  device=DEV          one more device of the volume, for a line in fstab\n"
	"  key_file=FILE       the key of an encrypted volume; without it, mount asks\n"
	"  direct_group=GROUP  who else may drive the SSD's own queues\n"
	"  nodirect            nobody may, root included: every program gets proxy\n"
	"  discard, nodiscard  discard freed space, or not (default: unless encrypted)\n"
	"  debug               log every FUSE request\n"
	"  allow_suid          the same as suid, which mount(8) does not pass on\n"
	"  allow_dev           the same as dev, likewise\n"
	"  remount             change ro, sync or the kernel's other flags on a mount\n"
	"  suid, dev, noexec, nosymfollow, sync, dirsync and their opposites, as in mount(8)\n";

static const struct {
	const char *on;
	const char *off;
	size_t offset;
	size_t given_offset; /* or 0 */
} switches[] = {
	{ "remount", NULL, FIELD(remount), 0 },
	{ "ro", "rw", FIELD(read_only), 0 },
	{ "allow_other", NULL, FIELD(allow_other), 0 },
	{ "nodirect", NULL, FIELD(no_direct), 0 },
	{ "nodiscard", "discard", FIELD(no_discard), FIELD(discard_given) },
	{ "suid", "nosuid", FIELD(suid), FIELD(suid_given) },
	{ "allow_suid", NULL, FIELD(suid), FIELD(suid_given) },
	{ "dev", "nodev", FIELD(dev), FIELD(dev_given) },
	{ "allow_dev", NULL, FIELD(dev), FIELD(dev_given) },
	{ "noexec", "exec", FIELD(no_exec), 0 },
	{ "nosymfollow", "symfollow", FIELD(no_symfollow), 0 },
	{ "sync", "async", FIELD(sync), 0 },
	{ "dirsync", NULL, FIELD(dirsync), 0 },
	{ "debug", NULL, FIELD(debug), 0 },
};

/* Meant for mount(8) or systemd; without effect, as reads never update atime; what the mount
 * table shows, and a remount hands back; or a choice of FUSE's transport, of which there is one. */
static const char *const ignored[] = {
	"defaults",    "auto",
	"noauto",      "user",
	"nouser",      "users",
	"owner",       "group",
	"nofail",      "_netdev",
	"comment",     "silent",
	"loud",        "default_permissions",
	"atime",       "noatime",
	"diratime",    "nodiratime",
	"relatime",    "norelatime",
	"strictatime", "nostrictatime",
	"lazytime",    "nolazytime",
	"iversion",    "noiversion",
	"nomand",      "mand",
	"nousers",     "noowner",
	"nogroup",     "helper",
	"uhelper",     "user_id",
	"group_id",    "blksize",
	"max_read",    "seclabel",
	"idmapped",    "io_uring",
	"noio_uring",
};

static const char *const contexts[] = { "context", "fscontext", "defcontext", "rootcontext" };

/* Whether `option` is `name` or `name=VALUE`. */
static bool is_named(const char *option, const char *name)
{
	size_t len = strcspn(option, "=");

	return len == strlen(name) && strncmp(option, name, len) == 0;
}

static bool parse_switch(const char *option, struct options *out)
{
	for (size_t i = 0; i < ARRAY_SIZE(switches); i++) {
		bool on = strcmp(option, switches[i].on) == 0;

		if (on || (switches[i].off && strcmp(option, switches[i].off) == 0)) {
			*(bool *)((char *)out + switches[i].offset) = on;
			if (switches[i].given_offset)
				*(bool *)((char *)out + switches[i].given_offset) = true;
			return true;
		}
	}
	return false;
}

static bool is_ignored(const char *option)
{
	for (size_t i = 0; i < ARRAY_SIZE(ignored); i++)
		if (is_named(option, ignored[i]))
			return true;
	return !*option || strncasecmp(option, "x-", 2) == 0;
}

static int parse_commit(const char *text, struct options *out, struct diag *diag)
{
	char *end;
	double seconds = strtod(text, &end);

	if (end == text || *end || text[strspn(text, "0123456789.")] || seconds > MAX_COMMIT_S)
		return diag_set(diag, -EINVAL, "commit=%s: give a number of seconds, at most %d",
				text, MAX_COMMIT_S);
	out->commit_ms = seconds ? MAX((uint32_t)(seconds * 1000), 1) : FS_DEFAULT_COMMIT_MS;
	out->commit_given = seconds > 0;
	return 0;
}

static int parse_cache(const char *text, struct options *out, struct diag *diag)
{
	int err = units_parse_size("cache", text, &out->cache_bytes, diag);

	out->cache_given = true;
	if (!err && out->cache_bytes < FS_MIN_CACHE_BYTES)
		return diag_set(diag, -EINVAL, "cache=%s: too small; give at least %s", text,
				units_size(FS_MIN_CACHE_BYTES).text);
	return err;
}

static int parse_group(const char *text, struct options *out, struct diag *diag)
{
	bool is_number = *text && !text[strspn(text, "0123456789")];
	const struct group *group = is_number ? NULL : getgrnam(text);

	if (group)
		out->direct_group = group->gr_gid;
	else if (is_number && strtoull(text, NULL, 10) < (gid_t)-1)
		out->direct_group = (gid_t)strtoull(text, NULL, 10);
	else
		return diag_set(diag, -EINVAL,
				"direct_group=%s: no such group; give a group's name or number",
				text);
	return 0;
}

/* Double quotes let a name have commas. */
static const char *unquote(char *name)
{
	size_t len = strlen(name);

	if (len < 2 || name[0] != '"' || name[len - 1] != '"')
		return name;
	name[len - 1] = '\0';
	return name + 1;
}

static int parse_key_file(char *equals, struct options *out, struct diag *diag)
{
	if (!equals || !equals[1])
		return diag_set(diag, -EINVAL, "key_file=: name a file, or - for standard input");
	out->key_file = unquote(equals + 1);
	return 0;
}

static int add_device(const char *name, struct options *out, struct diag *diag)
{
	if (out->ndevices == FS_MAX_DEVICES)
		return diag_set(diag, -EINVAL, "too many devices; a volume has at most %d",
				FS_MAX_DEVICES);
	out->devices[out->ndevices++] = name;
	return 0;
}

static int parse_option(char *option, struct options *out, struct diag *diag)
{
	char *equals = strchr(option, '=');
	const char *value = equals ? equals + 1 : "";

	if (parse_switch(option, out) || is_ignored(option))
		return 0;
	if (is_named(option, "commit"))
		return parse_commit(value, out, diag);
	if (is_named(option, "cache"))
		return parse_cache(value, out, diag);
	if (is_named(option, "device"))
		return *value ? add_device(unquote(equals + 1), out, diag)
			      : diag_set(diag, -EINVAL,
					 "device=: name one of the volume's devices");
	if (is_named(option, "key_file"))
		return parse_key_file(equals, out, diag);
	if (is_named(option, "direct_group"))
		return parse_group(value, out, diag);
	for (size_t i = 0; i < ARRAY_SIZE(contexts); i++) {
		if (equals && is_named(option, contexts[i])) {
			out->contexts[i] = option;
			return 0;
		}
	}
	if (out->sloppy)
		return 0;
	return diag_set(diag, -EINVAL, "%s: unknown mount option; --help lists them", option);
}

/* Like strsep(), but a comma between double quotes does not split. */
static char *next_option(char **list)
{
	char *option = *list, *end = option;

	for (bool quoted = false; *end && (quoted || *end != ','); end++)
		quoted ^= *end == '"';
	*list = *end ? end + 1 : NULL;
	*end = '\0';
	return option;
}

static int parse_option_list(char *list, struct options *out, struct diag *diag)
{
	int err = 0;

	while (list && !err)
		err = parse_option(next_option(&list), out, diag);
	return err;
}

static int parse_devices(char *list, struct options *out, struct diag *diag)
{
	const char *separators = access(list, F_OK) ? "," : ""; /* a file's name may have commas */
	int err = 0;

	while (list && !err) {
		const char *name = strsep(&list, separators);

		if (!*name)
			return diag_set(diag, -EINVAL,
					"a device's name is empty; put one comma between names");
		err = add_device(name, out, diag);
	}
	out->nsource_devices = out->ndevices;
	return err;
}

/* Takes the flags, and collects the lists of mount options, since -s may follow them. */
static int parse_flags(int argc, char **argv, struct options *out, char **lists, struct diag *diag)
{
	static char ro[] = "ro", rw[] = "rw";
	static const struct option names[] = {
		{ "foreground", no_argument, NULL, 'F' },
		{ "options", required_argument, NULL, 'o' },
		{ "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },
		{ 0 },
	};
	int flag, nlists = 0;

	while ((flag = option_next(argc, argv, ":o:t:N:rwfsnvhV", names, diag)) > 0) {
		if (nlists == MAX_OPTION_LISTS)
			return diag_set(diag, -EINVAL, "too many -o flags; join them with commas");
		if (strchr("orw", flag))
			lists[nlists++] = flag == 'o' ? optarg : flag == 'r' ? ro : rw;
		if (flag == 'N')
			out->namespace = optarg;
		out->foreground |= flag == 'F';
		out->fake |= flag == 'f';
		out->sloppy |= flag == 's';
		out->verbose |= flag == 'v';
		out->help |= flag == 'h';
		out->version |= flag == 'V';
	}
	return flag < 0 ? flag : nlists;
}

int options_parse(int argc, char **argv, struct options *out, struct diag *diag)
{
	char *lists[MAX_OPTION_LISTS] = { 0 };
	int nlists, err;

	*out = (struct options){
		.commit_ms = FS_DEFAULT_COMMIT_MS,
		.cache_bytes = FS_DEFAULT_CACHE_BYTES,
		.direct_group = (gid_t)-1,
	};
	nlists = parse_flags(argc, argv, out, lists, diag);
	if (nlists < 0)
		return nlists;
	if (out->help || out->version)
		return 0;
	if (argc - optind < 2)
		return diag_set(diag, -EINVAL, "give a device and a mount point; try --help");
	if (argc - optind > 2)
		return diag_set(
			diag, -EINVAL,
			"too many arguments; separate devices with commas, as in a.img,b.img DIR");
	out->mount_point = argv[optind + 1];
	err = parse_devices(argv[optind], out, diag);
	for (int i = 0; i < nlists && !err; i++)
		err = parse_option_list(lists[i], out, diag);
	return err;
}
