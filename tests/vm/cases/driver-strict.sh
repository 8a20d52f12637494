# shellcheck shell=dash
# kernel: iomem=strict
# With the distribution's defaults sysfs refuses to map the doorbells, and VFIO maps them instead.
to_vfio "$SSD1" "$SSD2"
DOORBELLS=vfio "$BUILD/tests/vm/test_vfio"

# One fault on purpose, which also shows that the other cases' faults would be seen. The kernel
# limits the rate of these messages, so this comes last in its boot.
dmesg | grep -E "$TROUBLE" && fail "a fault came too early"
EXPECT_IOMMU_FAULT=1 "$BUILD/tests/vm/test_vfio"
dmesg -c | grep -E "$TROUBLE" || fail "the fault was not logged"
