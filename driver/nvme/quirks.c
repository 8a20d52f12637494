/* The models that need more time than the specification gives them, as Linux and SPDK know them. */
#include "common/util.h"
#include "driver/nvme/ctrl.h"

uint64_t nvme_rest_after_open_ns(uint32_t pci_id)
{
	switch (pci_id) {
	case 0x80860953: /* Intel's data centre SSDs are not ready after VFIO's reset */
	case 0x80860a53:
	case 0x80860a54:
		return 2 * NS_PER_S;
	default:
		return 0;
	}
}

uint64_t nvme_rest_after_disable_ns(uint32_t pci_id)
{
	switch (pci_id) {
	case 0x144da821: /* Samsung PM1725 and its successors */
	case 0x144da822:
	case 0x144da826:
	case 0x1bb10100: /* Seagate Nytro */
	case 0x1c580003: /* HGST */
	case 0x1c580023: /* WDC SN200 */
	case 0x1c5f0540: /* Memblaze PBlaze4 */
		return 2500 * NS_PER_MS;
	default:
		return 0;
	}
}
