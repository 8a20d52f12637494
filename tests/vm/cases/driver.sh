# shellcheck shell=dash
# The driver on VFIO itself: peer DMA, shared doorbells, resets and locks.
to_vfio "$SSD1" "$SSD2"
"$BUILD/tests/vm/test_vfio"
