/* What `gpunvme bind`, `unbind` and `doctor` share. */
#ifndef TOOLS_BIND_H
#define TOOLS_BIND_H

#include "common/diag.h"

/* $GPUNVME_SYSROOT, or "": the `root` of driver/nvme/pci.h. */
const char *bind_system_root(void);

/* Each fails with -EBUSY, and says by what, if a controller on that driver is in use. */
int bind_check_idle_on_kernel(const char *root, const char *address, struct diag *diag);
int bind_check_idle_on_vfio(const char *root, const char *address, struct diag *diag);

#endif
