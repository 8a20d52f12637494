/* PRP entries and lists, by section 4.1.1 of the NVMe base specification 2.0. */
#include "driver/soft/prp.h"

#include <nvme/types.h>
#include <string.h>

#include "common/util.h"

static uint16_t load_entry(const struct soft_iommu *iommu, uint64_t iova, uint64_t *entry)
{
	const uint64_t *at = soft_iommu_translate(iommu, iova, sizeof(*at));

	if (iova % sizeof(*at))
		return NVME_SC_PRP_INVALID_OFFSET;
	if (!at)
		return NVME_SC_DATA_XFER_ERROR;
	*entry = __atomic_load_n(at, __ATOMIC_RELAXED);
	return NVME_SC_SUCCESS;
}

/* Takes the next page from the list at *list. A page's last entry leads to another list, unless
 * it is the transfer's last. */
static uint16_t next_page(const struct soft_iommu *iommu, uint64_t *list, bool last, uint64_t *page)
{
	uint16_t status;

	if (!last && (*list + sizeof(*page)) % GNV_PAGE_BYTES == 0) {
		status = load_entry(iommu, *list, list);
		if (status)
			return status;
		if (*list % GNV_PAGE_BYTES)
			return NVME_SC_PRP_INVALID_OFFSET;
	}
	status = load_entry(iommu, *list, page);
	*list += sizeof(*page);
	return status;
}

uint16_t prp_walk(const struct soft_iommu *iommu, const struct gnv_sqe *sqe, uint64_t len_bytes,
		  struct prp_span *spans, unsigned *nspans)
{
	struct prp_span *span = spans;
	uint64_t list = sqe->prp2;
	bool has_list;

	if (sqe->prp1 % 4)
		return NVME_SC_PRP_INVALID_OFFSET;
	span->iova = sqe->prp1;
	span->len_bytes = MIN(len_bytes, GNV_PAGE_BYTES - sqe->prp1 % GNV_PAGE_BYTES);
	len_bytes -= span->len_bytes;
	has_list = len_bytes > GNV_PAGE_BYTES;
	while (len_bytes) {
		uint64_t page = sqe->prp2, page_bytes = MIN(len_bytes, GNV_PAGE_BYTES);
		uint16_t status =
			has_list ? next_page(iommu, &list, page_bytes == len_bytes, &page) : 0;

		if (status)
			return status;
		if (page % GNV_PAGE_BYTES)
			return NVME_SC_PRP_INVALID_OFFSET;
		if (page != span->iova + span->len_bytes)
			*++span = (struct prp_span){ .iova = page };
		span->len_bytes += page_bytes;
		len_bytes -= page_bytes;
	}
	*nspans = (unsigned)(span - spans) + 1;
	return NVME_SC_SUCCESS;
}

static uint16_t copy(const struct soft_iommu *iommu, const struct prp_span *spans, unsigned nspans,
		     uint8_t *data, bool to_spans)
{
	for (const struct prp_span *span = spans; span < spans + nspans; span++) {
		/* A page at a time, since a span may cross from one region into the next. */
		for (uint64_t iova = span->iova, left = span->len_bytes, len; left; left -= len) {
			uint8_t *page;

			len = MIN(left, GNV_PAGE_BYTES - iova % GNV_PAGE_BYTES);
			page = soft_iommu_translate(iommu, iova, len);
			if (!page)
				return NVME_SC_DATA_XFER_ERROR;
			memcpy(to_spans ? page : data, to_spans ? data : page, len);
			data += len;
			iova += len;
		}
	}
	return NVME_SC_SUCCESS;
}

uint16_t prp_gather(const struct soft_iommu *iommu, const struct prp_span *spans, unsigned nspans,
		    void *data)
{
	return copy(iommu, spans, nspans, data, false);
}

uint16_t prp_scatter(const struct soft_iommu *iommu, const struct prp_span *spans, unsigned nspans,
		     const void *data)
{
	return copy(iommu, spans, nspans, (void *)data, true);
}
