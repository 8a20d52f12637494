/* What cuFile tells of the PCI bus, from sysfs. */
#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "gpu/cufile/cuda.h"
#include "gpu/cufile/dropin.h"

#define DEVICES "/sys/bus/pci/devices/"
#define CLASS_DISPLAY 0x03
#define CLASS_NVME 0x0108

struct dropin_status cuFileGetBARSizeInKB(int gpu, size_t *kib)
{
	char address[32], path[PATH_MAX];
	struct stat st;

	dropin_load_cuda();
	if (!kib || !cuda.init || cuda.init(0) ||
	    cuda.device_address(address, sizeof(address), gpu))
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL,
				     "no place for the result, or no such GPU");
	for (char *at = address; *at; at++)
		*at = (char)tolower(*at);
	snprintf(path, sizeof(path), DEVICES "%s/resource1", address);
	if (stat(path, &st)) {
		/* A 64-bit first BAR takes two places. */
		snprintf(path, sizeof(path), DEVICES "%s/resource2", address);
		if (stat(path, &st))
			return dropin_refuse(__func__, DROPIN_INTERNAL, errno,
					     "sysfs has no such BAR");
	}
	*kib = (size_t)st.st_size / 1024;
	return DROPIN_OK;
}

/* -1 if there is none. */
static long read_number(const char *device, const char *name)
{
	char path[PATH_MAX], text[32];
	FILE *file;
	long number;

	snprintf(path, sizeof(path), "%s/%s", device, name);
	file = fopen(path, "re");
	if (!file)
		return -1;
	number = fgets(text, sizeof(text), file) ? strtol(text, NULL, 0) : -1;
	fclose(file);
	return number;
}

/* A device's real path names the bridges above it. The kernel's names need no escaping. */
static void list_devices(FILE *out)
{
	const char *separator = "";
	char path[PATH_MAX];
	glob_t found;

	if (glob(DEVICES "*", 0, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		const char *device = found.gl_pathv[i];
		long class = read_number(device, "class");

		if ((class >> 16 != CLASS_DISPLAY && class >> 8 != CLASS_NVME) ||
		    !realpath(device, path))
			continue;
		fprintf(out,
			"%s\n{\"address\": \"%s\", \"kind\": \"%s\", \"numa_node\": %ld, \"path\": \"%s\"}",
			separator, device + strlen(DEVICES),
			class >> 8 == CLASS_NVME ? "nvme" : "gpu", read_number(device, "numa_node"),
			path);
		separator = ",";
	}
	globfree(&found);
}

struct dropin_status cuFileExportPCIeTopology(const char *path)
{
	FILE *out = path ? fopen(path, "we") : NULL;
	bool failed;

	if (!out)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, path ? errno : EINVAL,
				     "cannot create the file");
	fputs("{\"devices\": [", out);
	list_devices(out);
	fputs("\n]}\n", out);
	failed = ferror(out);
	if (fclose(out) || failed)
		return dropin_refuse(__func__, DROPIN_INTERNAL, errno, "cannot write the file");
	return DROPIN_OK;
}
