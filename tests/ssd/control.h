/* How a test sets up an emulated SSD, breaks it, and sees what it did.
 *
 * In a program that is linked with the emulator, a PCI address stands for two files in the folder
 * that SSD_FOLDER_VARIABLE names: ADDRESS.img is the medium, and ADDRESS.ctl this struct, which any
 * process may map. The folder is also the root of the machine's /sys. */
#ifndef TESTS_SSD_CONTROL_H
#define TESTS_SSD_CONTROL_H

#include <stdint.h>

#define SSD_FOLDER_VARIABLE "GPUNVME_TEST_SSDS"
#define SSD_MAX_QUEUES 1024U

enum {
	SSD_FAULTY_ADMIN = 1 << 0,
	SSD_FAULTY_OWN = 1 << 1,
	SSD_FAULTY_CLIENTS = 1 << 2,
};

struct ssd_control {
#define FIELD(name, initial) _Atomic uint64_t name;
#include "tests/ssd/control.def"
#undef FIELD
	_Atomic uint64_t commands[SSD_MAX_QUEUES + 1]; /* fetched, by queue ID */
};

static inline void ssd_control_init(struct ssd_control *control)
{
#define FIELD(name, initial) control->name = (initial);
#include "tests/ssd/control.def"
#undef FIELD
}

#endif
