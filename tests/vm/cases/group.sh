# shellcheck shell=dash
# Two controllers in one IOMMU group are usable together, and only together.
make_tree
to_kernel "$TWIN1" "$TWIN2"
refused "not bound to vfio-pci (its driver is nvme)" mkfs.gpunvme -f "$TWIN1"
refused "$TWIN2 in it is bound to nvme" gpunvme bind "$TWIN1"
to_vfio "$TWIN1"
refused "not viable, because $TWIN2" mkfs.gpunvme -f "$TWIN1"
gpunvme bind "$TWIN1" "$TWIN2"
mkfs.gpunvme -f "$TWIN1" "$TWIN2"
store "$TWIN1,$TWIN2"
verify "$TWIN1,$TWIN2"
gpunvme unbind "$TWIN1" "$TWIN2"
refused "not an NVMe controller" mkfs.gpunvme -f 00:06.0
refused "no such PCI device" mkfs.gpunvme -f 00:1e.0
