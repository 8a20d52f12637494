/* The thread that hears what the kernel and the SSD have to say about the device, and tells the
 * program. It is not the service thread, since an SSD can be slow to hand over its SMART log. */
#include <err.h>
#include <errno.h>
#include <nvme/types.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "driver/nvme/ctrl.h"

/* The kernel reports a PCIe error first, and only then resets the link if it must. */
#define LINK_RESET_NS (2 * NS_PER_S)

static struct ssd_hooks hooks;

void ssd_set_hooks(const struct ssd_hooks *given)
{
	hooks = *given;
}

void nvme_log(const struct ssd *ssd, const char *text)
{
	struct diag line;

	diag_format(&line, "%s: %s", ssd->name, text);
	if (hooks.log)
		hooks.log(line.text);
	else
		warnx("%s", line.text);
}

static void log_warnings(const struct ssd *ssd, unsigned bits)
{
	static const char *const meanings[8] = {
		"its spare blocks are running out; replace it",
		"it is too hot or too cold; check its cooling",
		"errors or wear have made it unreliable; copy its data, and replace it",
		"it has turned read-only; copy its data, and replace it",
		"its power-loss protection has failed; replace it",
	};

	for (unsigned bit = 0; bit < ARRAY_SIZE(meanings); bit++) {
		struct diag text;

		if (!(bits >> bit & 1))
			continue;
		diag_format(&text, "SMART critical warning 0x%02x: %s", 1U << bit,
			    meanings[bit] ?: "see the SSD's manual");
		nvme_log(ssd, text.text);
	}
}

/* Logs each warning when it appears. Needs admin_lock, and returns as nvme_ring_run() does. */
static int read_smart(struct ssd *ssd)
{
	const struct nvme_smart_log *log;
	struct gnv_sqe sqe = {
		.opcode = nvme_admin_get_log_page,
		.nsid = NVME_NSID_ALL,
		.cdw10 = (sizeof(*log) / sizeof(uint32_t) - 1) << 16 | NVME_LOG_LID_SMART,
	};
	const void *data;
	int result = nvme_admin_fetch(ssd, &sqe, sizeof(*log), &data);

	if (result)
		return result;
	log = data;
	log_warnings(ssd, log->critical_warning & ~ssd->status.smart.warnings);
	pthread_mutex_lock(&ssd->lock);
	ssd->status.smart = (struct ssd_smart){
		.known = true,
		.warnings = log->critical_warning,
		.spare_percent = log->avail_spare,
		.used_percent = log->percent_used,
		.kelvins = (uint16_t)(log->temperature[1] << 8 | log->temperature[0]),
	};
	memcpy(&ssd->status.smart.media_errors, log->media_errors, sizeof(uint64_t));
	pthread_mutex_unlock(&ssd->lock);
	return 0;
}

static void check_up(struct ssd *ssd)
{
	pthread_mutex_lock(&ssd->admin_lock);
	if (!ssd->status.lost && (!nvme_ctrl_is_up(ssd) || read_smart(ssd) < 0))
		nvme_ctrl_reset(ssd, false);
	pthread_mutex_unlock(&ssd->admin_lock);
}

static bool take_event(const struct pollfd *watch)
{
	eventfd_t count;

	return watch->revents && !eventfd_read(watch->fd, &count);
}

static void *monitor(void *arg)
{
	enum {
		STOP,
		REQUEST,
		ERROR
	};
	struct ssd *ssd = arg;
	struct pollfd watch[] = {
		[STOP] = { ssd->monitor.stop_fd, POLLIN, 0 },
		[REQUEST] = { ssd->bus->request_fd, POLLIN, 0 },
		[ERROR] = { ssd->bus->error_fd, POLLIN, 0 },
	};
	uint64_t wait_ns = ssd->bus->checkup_ns;

	while (!watch[STOP].revents) {
		struct timespec wait = timespec_from_ns(wait_ns);

		if (!ppoll(watch, ARRAY_SIZE(watch), &wait, NULL)) {
			check_up(ssd);
			wait_ns = ssd->bus->checkup_ns;
		}
		if (take_event(&watch[REQUEST])) {
			nvme_log(ssd,
				 "the kernel wants it back, since it is being unbound or removed");
			if (hooks.wanted_back)
				hooks.wanted_back();
		}
		if (take_event(&watch[ERROR])) {
			nvme_log(ssd, "it had an uncorrectable PCIe error; see dmesg");
			wait_ns = LINK_RESET_NS;
		}
	}
	return NULL;
}

int nvme_monitor_start(struct ssd *ssd, struct diag *diag)
{
	int fd, err;

	pthread_mutex_lock(&ssd->admin_lock);
	err = read_smart(ssd);
	pthread_mutex_unlock(&ssd->admin_lock);
	if (err < 0)
		return nvme_explain(ssd, err, "give its SMART log", diag);
	fd = ssd->monitor.stop_fd = eventfd(0, EFD_CLOEXEC);
	err = fd < 0 ? -errno : thread_start(&ssd->monitor.thread, "gnv-monitor", monitor, ssd);
	if (!err)
		return 0;
	close_if_open(fd);
	ssd->monitor.stop_fd = -1;
	return diag_set(diag, err, "%s: cannot start a thread: %s", ssd->name, strerror(-err));
}

void nvme_monitor_stop(struct ssd *ssd)
{
	if (ssd->monitor.stop_fd < 0)
		return;
	eventfd_write(ssd->monitor.stop_fd, 1);
	pthread_join(ssd->monitor.thread, NULL);
	close(ssd->monitor.stop_fd);
}
