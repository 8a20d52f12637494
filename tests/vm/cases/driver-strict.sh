# shellcheck shell=dash
# kernel: iomem=strict
# With the distribution's defaults sysfs refuses to map the doorbells, and VFIO maps them instead.
to_vfio "$SSD1" "$SSD2"
DOORBELLS=vfio "$BUILD/tests/vm/test_vfio"
