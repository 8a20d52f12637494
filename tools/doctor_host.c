/* gpunvme doctor: the kernel, the GPU's driver, and this process's privileges. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/units.h"
#include "common/util.h"
#include "driver/block/block.h"
#include "driver/nvme/pci.h"
#include "tools/doctor.h"

#define ENOUGH_LOCKED_BYTES GIB
#define CUDA_MAPS_DMA_BUFS 13030 /* as cuDriverGetVersion() writes 13.3 */

static bool has_capability(unsigned capability)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !syscall(SYS_capget, &header, data) &&
	       data[CAP_TO_INDEX(capability)].effective & CAP_TO_MASK(capability);
}

static void check_fuse(struct doctor *doctor)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/dev/fuse", doctor->root);
	if (access(path, R_OK | W_OK))
		doctor_report(doctor, "fuse", VERDICT_LIMIT,
			      "run `modprobe fuse`; give a container `--device /dev/fuse --cap-add "
			      "SYS_ADMIN`",
			      "/dev/fuse: %s, so no volume can be mounted", strerror(errno));
	else
		doctor_report(doctor, "fuse", VERDICT_OK, NULL, "volumes can be mounted");
}

static void check_io_uring(struct doctor *doctor)
{
	struct block_queue *queue;
	bool works = false;

	if (!block_queue_create(&queue)) {
		works = block_queue_has_uring(queue);
		block_queue_destroy(queue);
	}
	if (works)
		doctor_report(doctor, "io_uring", VERDICT_OK, NULL, "available");
	else
		doctor_report(doctor, "io_uring", VERDICT_LIMIT,
			      "run `sysctl kernel.io_uring_disabled=0`; in a container, allow the "
			      "io_uring calls in its seccomp profile",
			      "forbidden, so files and block devices are read by threads");
}

static void check_iommu(struct doctor *doctor)
{
	glob_t units = sysfs_glob(doctor->root, "/sys/class/iommu/*");

	if (units.gl_pathc)
		doctor_report(doctor, "iommu", VERDICT_OK, NULL, "on (%s)",
			      basename(units.gl_pathv[0]));
	else
		doctor_report(doctor, "iommu", VERDICT_LIMIT, PCI_IOMMU_FIX,
			      "off or absent, so there is no direct or relay path");
	globfree(&units);
}

static void check_locked_memory(struct doctor *doctor)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY || has_capability(CAP_IPC_LOCK))
		doctor_report(doctor, "memlock", VERDICT_OK, NULL, "no limit on locked memory");
	else if (limit.rlim_cur >= ENOUGH_LOCKED_BYTES)
		doctor_report(doctor, "memlock", VERDICT_OK, NULL, "%s may be locked",
			      units_size(limit.rlim_cur).text);
	else
		doctor_report(
			doctor, "memlock", VERDICT_LIMIT,
			"mount as root, or after `ulimit -l unlimited` (in a systemd unit, "
			"LimitMEMLOCK=infinity)",
			"%s may be locked, and on direct and relay every client's buffers count "
			"against the daemon's limit",
			units_size(limit.rlim_cur).text);
}

/* True also when the kernel's configuration can't be read: most distributions set it. */
static bool may_have_strict_devmem(const struct doctor *doctor)
{
	char path[PATH_MAX], line[256];
	bool strict = false;
	FILE *config;

	snprintf(path, sizeof(path), "%s/boot/config-%.64s", doctor->root,
		 sysfs_read(doctor->root, "/proc/sys/kernel/osrelease").text);
	config = fopen(path, "re");
	if (!config)
		return true;
	while (fgets(line, sizeof(line), config))
		strict |= !strcmp(line, "CONFIG_IO_STRICT_DEVMEM=y\n");
	fclose(config);
	return strict;
}

static void check_doorbells(struct doctor *doctor)
{
	struct sysfs_text lockdown = sysfs_read(doctor->root, "/sys/kernel/security/lockdown");

	if (*lockdown.text && !strstr(lockdown.text, "[none]"))
		doctor_report(doctor, "doorbells", VERDICT_LIMIT,
			      "turn off lockdown (Secure Boot often turns it on), or accept relay",
			      "the kernel is locked down, so sysfs maps no BAR for a GPU");
	else if (!strstr(sysfs_read(doctor->root, "/proc/cmdline").text, "iomem=relaxed") &&
		 may_have_strict_devmem(doctor))
		doctor_report(
			doctor, "doorbells", VERDICT_LIMIT,
			"boot with `iomem=relaxed`, or accept relay",
			"with CONFIG_IO_STRICT_DEVMEM, sysfs does not map an SSD's doorbells, "
			"so the best path is relay");
	else
		doctor_report(doctor, "doorbells", VERDICT_OK, NULL,
			      "sysfs can map an SSD's doorbells");
}

static void check_privileges(struct doctor *doctor)
{
	if (strstr(sysfs_read(doctor->root, "/proc/driver/nvidia/params").text,
		   "PeerMappingOverride=1"))
		doctor_report(doctor, "privileges", VERDICT_OK, NULL,
			      "PeerMappingOverride lets any user's GPU reach doorbells");
	else if (has_capability(CAP_SYS_ADMIN))
		doctor_report(doctor, "privileges", VERDICT_OK, NULL,
			      "CAP_SYS_ADMIN lets this user's GPU reach doorbells");
	else
		doctor_report(
			doctor, "privileges", VERDICT_LIMIT,
			"run as root, or load the nvidia module with "
			"NVreg_RegistryDwords=\"PeerMappingOverride=1;\"",
			"CUDA will not map doorbells for this user, so kernels get relay at best");
}

/* 0 when there is no driver. The library stays loaded: it does not expect to be unloaded. */
static int cuda_driver_version(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	int (*get_version)(int *) = library ? dlsym(library, "cuDriverGetVersion") : NULL;
	int version = 0;

	return get_version && !get_version(&version) ? version : 0;
}

static void check_cuda_driver(struct doctor *doctor)
{
	struct sysfs_text module = sysfs_read(doctor->root, "/sys/module/nvidia/version");
	int version = cuda_driver_version();
	bool recent = version >= CUDA_MAPS_DMA_BUFS;

	if (!version) {
		doctor_report(doctor, "cuda-driver", VERDICT_LIMIT,
			      "install NVIDIA's driver; give a container `--gpus all`",
			      "no libcuda.so.1, so only host calls work");
		return;
	}
	doctor_report(doctor, "cuda-driver", recent ? VERDICT_OK : VERDICT_LIMIT,
		      recent ? NULL : "install a driver for CUDA 13.3 or later",
		      "for CUDA %d.%d (kernel module: %s)%s", version / 1000, version % 1000 / 10,
		      *module.text ? module.text : "none",
		      recent ? "" : ", so an SSD's data reaches the GPU through host memory");
}

void doctor_check_host(struct doctor *doctor)
{
	check_fuse(doctor);
	check_io_uring(doctor);
	check_iommu(doctor);
	check_locked_memory(doctor);
	check_doorbells(doctor);
	check_cuda_driver(doctor);
	check_privileges(doctor);
}
