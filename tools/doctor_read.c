/* gpunvme doctor: a read through the library, compared with the kernel's. */
#include <errno.h>
#include <sodium.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/units.h"
#include "common/util.h"
#include "gpunvme.h"
#include "tools/doctor.h"
#include "tools/nameless.h"

#define SAMPLE_BYTES (MIB + 13) /* several commands, and a ragged end */

/* These two return a descriptor, having filled `want` with the file's start; or -errno. */
static int make_sample(const char *folder, char *want, ssize_t *len_bytes)
{
	int fd, err;

	if (sodium_init() < 0)
		return -EIO;
	randombytes_buf(want, SAMPLE_BYTES);
	fd = nameless_open(folder);
	if (fd < 0)
		return -errno;
	*len_bytes = SAMPLE_BYTES;
	errno = ENOSPC; /* what a short write means */
	if (write(fd, want, SAMPLE_BYTES) == *len_bytes && !fsync(fd))
		return fd;
	err = -errno;
	close(fd);
	return err;
}

static int read_sample(const char *path, char *want, ssize_t *len_bytes)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC), err;

	if (fd < 0)
		return -errno;
	*len_bytes = pread(fd, want, SAMPLE_BYTES, 0);
	if (*len_bytes > 0)
		return fd;
	err = *len_bytes ? -errno : -ENODATA;
	close(fd);
	return err;
}

/* Taking a view makes the library probe the GPU's own route. */
static void check_view(struct doctor *doctor, gnv_file *file)
{
	gnv_view view;
	int err = gnv_view_get(file, NULL, &view);
	bool direct;

	if (err == -ENODEV)
		return; /* the checks of the driver and the bus have said so */
	if (err) {
		doctor_report(doctor, "gpu-path", VERDICT_FAIL, gnv_last_error(),
			      "kernels cannot read the file");
		return;
	}
	direct = !strcmp(gnv_view_path_name(view), "direct");
	doctor_report_path(doctor, "gpu_path", gnv_view_path_name(view));
	doctor_report(doctor, "gpu-path", direct ? VERDICT_OK : VERDICT_LIMIT,
		      direct ? NULL : gnv_view_path_reason(view), "kernels take the %s path",
		      gnv_view_path_name(view));
	gnv_view_put(view, NULL);
}

static void compare(struct doctor *doctor, const char *path, gnv_file *file, const char *want,
		    char *got, size_t len_bytes)
{
	bool direct;
	ssize_t ngot;

	for (size_t i = 0; i < len_bytes; i++)
		got[i] = (char)~want[i];
	ngot = gnv_pread(file, got, len_bytes, 0);
	direct = !strcmp(gnv_path_name(file), "direct");
	doctor_report_path(doctor, "path", gnv_path_name(file));
	doctor_report(doctor, "path", direct ? VERDICT_OK : VERDICT_LIMIT,
		      direct ? NULL : gnv_path_reason(file), "%s: host calls take the %s path",
		      path, gnv_path_name(file));
	if (ngot < 0) {
		doctor_report(doctor, "read", VERDICT_FAIL,
			      "see the daemon's log, and run `fsck.gpunvme --data`", "%s: %s", path,
			      gnv_last_error());
		return;
	}
	check_view(doctor, file);
	if ((size_t)ngot != len_bytes || memcmp(got, want, len_bytes) != 0)
		doctor_report(doctor, "read", VERDICT_FAIL,
			      "unless the file was being written, look in dmesg for IOMMU faults",
			      "%s: the library and the kernel read different bytes", path);
	else
		doctor_report(doctor, "read", VERDICT_OK, NULL,
			      "%s: %s came through the queue pair, and every byte is right", path,
			      units_size(len_bytes).text);
}

void doctor_check_read(struct doctor *doctor, const char *path)
{
	static char want[SAMPLE_BYTES], got[SAMPLE_BYTES];
	ssize_t len_bytes = 0;
	gnv_file *file;
	struct stat st;
	int fd;

	if (stat(path, &st))
		fd = -errno;
	else if (S_ISDIR(st.st_mode))
		fd = make_sample(path, want, &len_bytes);
	else
		fd = S_ISREG(st.st_mode) ? read_sample(path, want, &len_bytes) : -EINVAL;
	if (fd < 0) {
		doctor_report(
			doctor, "read", VERDICT_FAIL,
			"name a regular file that is not empty, or a folder that you can write to",
			"%s: %s", path, strerror(-fd));
		return;
	}
	if (gnv_fdopen(fd, 0, &file)) {
		doctor_report(doctor, "read", VERDICT_FAIL, gnv_last_error(),
			      "%s: the library cannot open it", path);
	} else {
		compare(doctor, path, file, want, got, (size_t)len_bytes);
		gnv_close(file);
	}
	close(fd);
}
